"""`FullyShardedDataParallel`, which joins a module's parameters into one flat one and gives each rank a range of it."""
