"""DeepSpeed's ZeRO checkpoints, read as whole parameters."""
