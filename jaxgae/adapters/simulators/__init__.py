"""Simulators: environments that are written in Python, and so cannot be compiled.

`factory` makes a `driver`, which turns the `steps` of a group of environments into arrays. A group
is stepped here (`groups`, `pettingzoo`), by `workers`, or by a ready-made `vector`.
"""
