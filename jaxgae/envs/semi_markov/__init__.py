"""Continuing tasks whose steps take unequal time, and whose optima are known exactly."""
