"""Advantage and return estimators for decisions that take time. They need only JAX and NumPy."""

from jaxgae.estimators.layouts import join_episodes, shift_values
from jaxgae.estimators.multistep import (
    discounted_cumsum,
    discounted_returns,
    gae,
    lambda_returns,
    td_errors,
)
from jaxgae.estimators.off_policy import vtrace

__all__ = [
    "discounted_cumsum",
    "discounted_returns",
    "gae",
    "join_episodes",
    "lambda_returns",
    "shift_values",
    "td_errors",
    "vtrace",
]
