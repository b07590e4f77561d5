"""The parts of training that follow from a plan."""
