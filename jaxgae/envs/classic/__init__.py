"""Gymnasium's standard small tasks, in JAX."""
