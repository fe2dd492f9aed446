"""Ways to pass bytes between ranks."""
