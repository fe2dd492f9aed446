"""Bytes to and from a place: a local path, a file object or a key in an object store."""
