"""Plain safetensors files and sharded folders of them."""
