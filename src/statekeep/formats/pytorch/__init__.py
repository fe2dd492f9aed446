"""PyTorch's files: `torch.save` in both forms, ESPnet snapshots and DCP folders."""
