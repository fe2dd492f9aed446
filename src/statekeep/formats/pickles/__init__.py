"""Pickles, read as inert data and written a block at a time."""
