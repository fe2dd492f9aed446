"""The snapshot: a tree of plain values and lazy arrays, and the ways to select and copy from it."""
