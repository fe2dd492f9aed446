"""Snapshots to bytes and back. Each format is a module or a package here, and a row in `table.py`."""
