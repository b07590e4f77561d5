"""Images and plots made from plain data."""
