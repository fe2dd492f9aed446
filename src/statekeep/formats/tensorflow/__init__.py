"""TensorFlow's checkpoint bundles: an index, and data files."""
