"""The running values of AdaLoRA's rank allocator, which a PEFT model's `state_dict` leaves out."""
