"""Where a run stands in its data, and how it gets back there."""
