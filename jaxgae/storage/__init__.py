"""Run folders, and the formats of what they hold."""
