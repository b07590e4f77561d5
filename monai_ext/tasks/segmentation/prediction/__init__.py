"""From a scan to its label map."""
