"""Simulators: environments that are written in Python, and so cannot be compiled."""
