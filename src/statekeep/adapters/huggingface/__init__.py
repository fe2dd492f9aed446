"""The names and layouts in which Transformers and PEFT save a model, which are not those of its state dict."""
