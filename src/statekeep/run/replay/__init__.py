"""What a program passed on its way to a step, and how a resumed one is led the same way."""
