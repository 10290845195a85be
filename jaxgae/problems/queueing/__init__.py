"""Multiclass queueing networks, with their presets, standard rules and exact tables."""
