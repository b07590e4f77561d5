"""From the checked cases to a plan."""
