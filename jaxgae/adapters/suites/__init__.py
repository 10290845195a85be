"""Adapters for the environments of other JAX libraries."""
