"""Apache SINGA's zip and snapshot files."""
