"""Exact optima and policy scores for finite semi-Markov decision problems, in float64."""

from jaxgae.exact.solver import Solution, evaluate, solve
from jaxgae.exact.tables import Tables

__all__ = ["Solution", "Tables", "evaluate", "solve"]
