"""Saves that several processes make together."""
