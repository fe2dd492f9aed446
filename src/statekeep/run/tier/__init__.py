"""The local tier: steps are committed to a fast folder on each machine, and drained to the run's own from there."""
