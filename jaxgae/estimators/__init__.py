"""Advantage and return estimators for decisions that take time. They need only JAX and NumPy."""

from jaxgae.estimators.advantages import gae, td_errors
from jaxgae.estimators.layouts import join_episodes, shift_values
from jaxgae.estimators.off_policy import vtrace
from jaxgae.estimators.returns import discounted_cumsum, discounted_returns, lambda_returns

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
