"""Live objects to a snapshot (capture), and back (build new ones; or match, apply and report)."""
