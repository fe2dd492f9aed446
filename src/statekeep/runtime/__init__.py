"""Buffers, threads and copying: what moving bytes quickly needs, with no knowledge of checkpoints."""
