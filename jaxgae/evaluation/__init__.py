"""Scoring policies, and trying environments."""
