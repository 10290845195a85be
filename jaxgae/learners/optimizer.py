"""One gradient step, with any Optax optimiser."""

import dataclasses
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxgae.core import collectives
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import is_used_by
from jaxgae.core.types import Metrics, Params, Scalar
from jaxgae.learners.state import Hyperparameters

OptimizerFactory = Callable[[Scalar], optax.GradientTransformation]
Objective = Callable[[Params], tuple[Scalar, Metrics]]

_FORM = (
    "optimizer(learning_rate) -> optax.GradientTransformation, with a traced learning rate; "
    "for a schedule of your own, chain optax.scale_by_schedule"
)


def adam(learning_rate: Scalar) -> optax.GradientTransformation:
    """On one vector, Adam is a few operations instead of a few for each layer."""
    return optax.flatten(optax.adam(learning_rate, eps=1e-5))


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The transformation is made anew from each scheduled learning rate."""

    make: OptimizerFactory = adam

    def init(self, params: Params, hyper: Hyperparameters) -> optax.OptState:
        with blamed("optimizer", _FORM):
            made = self.make(hyper.learning_rate)
            if not (hasattr(made, "init") and hasattr(made, "update")):
                raise ConfigError(f"optimizer must return a GradientTransformation, not {made!r}")
            state = made.init(params)
            if self.make is not adam:
                self._warn_if_unscheduled(params, state)
        return state

    def step(
        self,
        gradients: Params,
        terms: Metrics,
        vector: jax.Array,
        state: optax.OptState,
        hyper: Hyperparameters,
    ) -> tuple[jax.Array, optax.OptState, Metrics]:
        """Descend this device's gradients, averaged over the devices and clipped to a global norm.

        The parameters come and go as one vector, which is quicker to carry through a loop.
        """
        gradient, unravel = ravel_pytree(gradients)
        params, (gradient, terms) = unravel(vector), collectives.average((gradient, terms))
        clipped, _ = optax.clip_by_global_norm(hyper.max_gradient_norm).update(gradient, ())
        with blamed("optimizer", _FORM):
            changes, state = self.make(hyper.learning_rate).update(unravel(clipped), state, params)
            vector = optax.apply_updates(vector, ravel_pytree(changes)[0])
        return vector, state, {**terms, "gradient_norm": jnp.linalg.norm(gradient)}

    def _warn_if_unscheduled(self, params: Params, state: optax.OptState) -> None:
        if not is_used_by(lambda rate: self.make(rate).update(params, state, params), 1.0):
            warnings.warn(
                "optimizer does not use the learning rate that it is given when it updates, so "
                "learner.learning_rate_schedule has no effect",
                stacklevel=2,
            )
