"""Using a trained model outside of its bundle."""
