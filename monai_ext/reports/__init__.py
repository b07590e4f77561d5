"""Pictures and plots made from plain data."""
