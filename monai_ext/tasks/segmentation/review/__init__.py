"""Which predictions a person should look at: what is measured, its limits, and the verdict."""
