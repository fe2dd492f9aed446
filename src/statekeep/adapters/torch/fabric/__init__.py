"""What Lightning Fabric wraps around a loader."""
