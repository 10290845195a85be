"""The protocol of a learner, what most learners need, and the checks on a user's."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxgae.core import collectives
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import is_key, misfit, spread
from jaxgae.core.spec import Spec
from jaxgae.core.types import Heads, Metrics, Numbers, Params, PerDecision, PyTree, Scalar, Tree
from jaxgae.learners import faults
from jaxgae.learners.collector import Collector, Position, next_contexts
from jaxgae.learners.measures import Measures
from jaxgae.learners.metrics import as_terms
from jaxgae.learners.optimizer import Objective, Optimizer
from jaxgae.learners.state import Settings, State
from jaxgae.learners.timing import present_value
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Agent
from jaxgae.models.model import Outputs


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is static about a run. With `warm`, it starts from weights that were learned before."""

    spec: Spec
    settings: Settings
    agent: Agent
    optimizer: Optimizer
    collector: Collector
    measures: Measures
    warm: bool = False


@dataclasses.dataclass
class Learner:
    """An algorithm. Subclass it, write `learn`, and pass the class as `learner=`.

    All methods are pure and are compiled. `self.setup.spec` describes the environment, and
    `self.setup.settings` holds the config's static keys.

    >>> import jax, jaxgae
    >>> class Reinforce(jaxgae.Learner):
    ...     def learn(self, state, rollout):
    ...         def objective(params):
    ...             outputs = self.outputs(state.replace(params=params), rollout)
    ...             return -rollout.mean(outputs.log_prob * rollout.timestep.reward), {}
    ...
    ...         return self.descend(state, objective)
    >>> algorithm = jaxgae.make_algorithm("job_selection", learner=Reinforce)
    >>> state = jax.eval_shape(algorithm.init, jax.random.key(0))
    >>> state, metrics = jax.eval_shape(algorithm.step, state)
    >>> "gradient_norm" in metrics
    True
    """

    setup: Setup

    # What a subclass writes

    def init(self, state: State) -> State:
        """Return the first state with `shared` and `per_environment` set, if it uses them."""
        return state

    def explore(self, state: State, policy: Heads) -> Heads:
        """Return what a rollout draws its actions from. Masks apply again afterwards.

        `policy` is the model's, for one step of B environments. Evaluation uses it unchanged.
        `state` is the same at every step of a rollout, and so is its key.
        """
        return policy

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        """Return the new state, and scalars to log by name.

        `state` has a fresh `key` and the scheduled `hyperparameters`. Of the result, `params`,
        `optimizer`, `units`, `shared` and `per_environment` are kept.
        """
        raise NotImplementedError("a learner must define learn(self, state, rollout)")

    # What a subclass may call

    def outputs(self, state: State, rollout: Rollout) -> Outputs:
        """Run the model on a rollout's decisions. Gradients flow through its memory too."""
        start = jax.tree.map(lambda x: x[0], rollout.context.memory)
        sequences = rollout.context.replace(memory=start)
        return self.setup.agent.unroll(state.weights, sequences, rollout.sample)

    def next_outputs(self, state: State, rollout: Rollout) -> Outputs:
        """Run the model on the state that each step led to, even where it ended an episode."""
        contexts = next_contexts(rollout, state.position.context)
        rows = jax.tree.map(lambda x: x.reshape(rollout.done.size, *x.shape[2:]), contexts)
        outputs = self.setup.agent.outputs(state.weights, rows)
        return jax.tree.map(lambda x: x.reshape(*rollout.done.shape, *x.shape[1:]), outputs)

    def rewards(self, state: State, rollout: Rollout) -> PerDecision:
        """Return w * r: each step's own payments, discounted to the moment of its decision.

        Under the average objective, each is charged the rollout's reward rate for its duration.
        """
        settings, steps = self.setup.settings, rollout.timestep
        rate = state.hyperparameters.discount_rate
        reward_at = self.setup.spec.reward_at if settings.use_durations else "start"
        rewards = present_value(steps, rate, reward_at)
        if settings.objective != "average":
            return rewards
        durations = spread(steps.duration, rewards)
        earned, elapsed = collectives.average((rewards.mean(), durations.mean()))
        return rewards - jnp.where(elapsed > 0, earned / elapsed, 0) * durations

    def descend(self, state: State, objective: Objective) -> tuple[State, Metrics]:
        """Take one step of the run's optimiser on `objective(params) -> (total, terms)`."""

        def checked(params: Params) -> tuple[Scalar, Metrics]:
            if not (isinstance(result := objective(params), tuple) and len(result) == 2):
                raise ConfigError("learner's objective must return a pair: (total, {name: scalar})")
            return result

        vector, unravel = ravel_pytree(state.params)
        vector, optimizer, terms = self.setup.optimizer.step(
            checked, vector, unravel, state.optimizer, state.hyperparameters
        )
        return state.replace(params=unravel(vector), optimizer=optimizer), terms

    def average(self, tree: Tree) -> Tree:
        """Average a tree over the devices that share the environments."""
        return collectives.average(tree)

    # What training asks

    def collect(self, state: State) -> tuple[Position, Rollout]:
        own_key, key = jax.random.split(state.key)
        hyper = state.hyperparameters.scheduled(self.setup.settings, state.iteration)
        explore = jax.tree_util.Partial(
            self.explore, state.replace(hyperparameters=hyper, key=own_key)
        )
        return self.setup.collector(
            state.weights, state.env_parameters, state.position, key, explore
        )

    @property
    def envs_together(self) -> int:
        """The fewest environments that a device can hold."""
        return 1

    @property
    def updates_per_rollout(self) -> int:
        """Into how many parts a rollout is cut, with the devices meeting after each."""
        return 1

    @property
    def must_be_finite(self) -> tuple[str, ...]:
        """The metrics that stop a run when they are not finite, in the order of their making."""
        return ("gradient_norm",)


LearnerFactory = Callable[[Setup], Learner]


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
                metrics = collectives.average(as_terms("learner", terms))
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
    if collectives.devices() == 1:
        return jnp.bool_(True)
    arrays = [leaf for leaf in jax.tree.leaves(tree) if not is_key(leaf)]
    sums = jnp.nan_to_num(jnp.array([leaf.sum(dtype=jnp.float32) for leaf in arrays]))
    return (collectives.least(sums) == -collectives.least(-sums)).all()


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"
