"""A user's learner, with its mistakes named."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxgae.core import across
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import is_key, misfit
from jaxgae.core.types import Heads, Metrics, Numbers, PyTree
from jaxgae.learners import faults
from jaxgae.learners.learner import Learner, LearnerFactory, Setup
from jaxgae.learners.metrics import as_terms
from jaxgae.learners.rollout import Rollout
from jaxgae.learners.state import State

_LEARN = "learner.learn(state, rollout) -> (state, {name: scalar})"


@dataclasses.dataclass
class OwnLearner(Learner):
    inner: Learner

    @classmethod
    def of(cls, make: LearnerFactory, setup: Setup) -> "OwnLearner":
        with blamed("learner", "learner(setup, **kwargs), with the kwargs of learner.kwargs"):
            inner = make(setup)
        if not isinstance(inner, Learner):
            raise ConfigError(f"learner must be a subclass of jaxgae.Learner, not {make!r}")
        if getattr(inner, "setup", None) is not setup:
            raise ConfigError(
                "learner's __init__ must take the setup first, and pass it to super()"
            )
        return cls(setup, inner)

    def init(self, state: State) -> State:
        with blamed("learner", "learner.init(state) -> state"):
            state = self.inner.init(state)
            if not isinstance(state, State):
                raise ConfigError(f"learner.init must return the state, not {_kind(state)}")
            # With a dtype of its own, a Python number cannot change its type in a step.
            units, shared, own = jax.tree.map(
                lambda x: jnp.asarray(x, jnp.result_type(x)),
                (state.units, state.shared, state.per_environment),
            )
        count = self.setup.settings.num_envs
        if any(leaf.shape[:1] != (count,) for leaf in jax.tree.leaves(own)):
            raise ConfigError(
                f"every array of learner's per_environment must start with an axis of {count} "
                f"environments, but they are {jax.tree.map(jnp.shape, own)}"
            )
        return state.replace(units=units, shared=shared, per_environment=own)

    def explore(self, state: State, policy: Heads) -> Heads:
        with blamed("learner", "learner.explore(state, policy) -> policy"):
            changed = self.inner.explore(state, policy)
        if fault := misfit(changed, policy):
            raise ConfigError(f"in the policy that learner.explore returned, {fault}")
        return changed

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        if not self.setup.settings.use_durations:
            unpaid = dict.fromkeys(("reward_parts", "reward_offsets", "reward_spans"))
            rollout = rollout.replace(
                timestep=rollout.timestep.replace(duration=rollout.step_counts, **unpaid)
            )
        with blamed("learner", _LEARN):
            result = self.inner.learn(state, rollout)
        match result:
            case [State() as learned, terms]:
                metrics = across.average(as_terms("learner", terms))
            case _:
                raise ConfigError(f"learner returned {_kind(result)}, but is called as {_LEARN}")
        before, after = _learned_parts(state), _learned_parts(learned)
        if fault := misfit(after, before):
            raise ConfigError(f"learner.learn must keep the shapes that init gave, but {fault}")
        after = jax.tree.map(_as_before, after, before)
        agree = _same_on_all_devices((after["params"], after["units"], after["shared"]))
        return state.replace(**after), {**metrics, "fault": faults.unless(agree, faults.DRIFT)}


def _as_before(new: Numbers, old: jax.Array) -> jax.Array:
    if jnp.issubdtype(jnp.result_type(new), jnp.inexact) and not jnp.issubdtype(
        old.dtype, jnp.inexact
    ):
        raise ConfigError(
            f"learner.learn gives fractions where init gave {old.dtype}: start at 0.0"
        )
    return jnp.asarray(new, old.dtype)


def _learned_parts(state: State) -> dict[str, PyTree]:
    names = "params", "optimizer", "units", "shared", "per_environment"
    return {name: getattr(state, name) for name in names}


def _same_on_all_devices(tree: PyTree) -> jax.Array:
    if across.devices() == 1:
        return jnp.bool_(True)
    arrays = [leaf for leaf in jax.tree.leaves(tree) if not is_key(leaf)]
    sums = jnp.nan_to_num(jnp.array([leaf.sum(dtype=jnp.float32) for leaf in arrays]))
    return (across.least(sums) == -across.least(-sums)).all()


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"
