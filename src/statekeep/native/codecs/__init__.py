"""Codecs: reversible changes to a block, such as compression."""
