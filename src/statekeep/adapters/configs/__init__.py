"""Configs, which are stored as inert data and come back through the target."""
