"""What statekeep knows of each kind of live object. A framework is touched only if the program has imported it."""
