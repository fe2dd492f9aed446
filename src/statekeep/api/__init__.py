"""The public functions: one short pipeline each."""
