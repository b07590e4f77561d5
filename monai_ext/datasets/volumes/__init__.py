"""Labeled volumes in the layouts of the Decathlon and nnU-Net."""
