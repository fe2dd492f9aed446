"""What a `DistributedDataParallel` has learnt from training, and its `state_dict` lacks."""
