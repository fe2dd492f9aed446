"""MindSpore's `.ckpt` files."""
