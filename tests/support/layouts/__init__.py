"""Seeded parallel layouts. A state is saved on one and restored on another, and judged by the unsharded model."""
