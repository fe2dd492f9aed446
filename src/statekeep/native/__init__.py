"""The statekeep format, as docs/format.md defines it."""
