"""Normalizing, resampling, patches and augmentation of scans."""
