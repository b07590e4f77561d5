"""What the files of labeled scans hold: their structures, statistics and units, and the checks on those."""
