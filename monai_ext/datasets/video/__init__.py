"""Clips, and windows of their frames."""
