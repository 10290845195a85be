"""One product distribution for every action space."""

from jaxgae.distributions.product import ActionDistribution, Actions, Exploration, Sample

__all__ = ["ActionDistribution", "Actions", "Exploration", "Sample"]
