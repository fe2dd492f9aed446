"""What a run reads from its state between saves."""
