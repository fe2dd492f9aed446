"""Patches: checkpoints that store only how they differ from another."""
