"""A package for each bundle."""
