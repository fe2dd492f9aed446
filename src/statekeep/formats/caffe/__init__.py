"""Caffe's models and solver states."""
