"""A trained model: its weights with their meaning, and the one way to predict with it."""
