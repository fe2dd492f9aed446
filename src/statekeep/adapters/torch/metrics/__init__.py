"""The running values of torchmetrics' metrics, which their `state_dict` leaves out."""
