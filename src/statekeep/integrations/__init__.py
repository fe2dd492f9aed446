"""Plug-ins for training frameworks. Each imports its framework."""
