"""A training run: its loops, save points, retention and signals."""
