"""Scoring folders, and statistics over runs."""
