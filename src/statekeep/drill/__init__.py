"""The drill: run a training command, stop it, resume it, and compare it with unbroken runs."""
