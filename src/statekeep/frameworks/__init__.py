"""Live objects to a snapshot and back. A framework is touched only if the program has imported it."""
