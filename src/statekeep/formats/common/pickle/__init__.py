"""Pickles: parsed as data, never run, and written a block at a time."""
