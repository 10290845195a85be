"""Gymnasium environments, which run in Python on the host."""
