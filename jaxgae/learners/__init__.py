"""Collecting a rollout and learning from it: pure functions of explicit state."""
