"""Orbax's checkpoints: a tree of zarr arrays, in plain files or in an OCDBT database."""
