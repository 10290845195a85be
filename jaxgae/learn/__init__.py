"""Rollout, advantages, loss and update: pure functions of explicit state."""
