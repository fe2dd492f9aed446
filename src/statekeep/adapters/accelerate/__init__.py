"""Hugging Face Accelerate: its prepared loaders, and the `Accelerator`."""
