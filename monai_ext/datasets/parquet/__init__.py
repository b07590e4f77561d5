"""Hugging Face image tables."""
