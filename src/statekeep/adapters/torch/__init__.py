"""PyTorch's tensors, modules, optimizers, gradients and loaders."""
