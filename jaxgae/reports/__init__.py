"""Logs, progress, plots and trackers."""
