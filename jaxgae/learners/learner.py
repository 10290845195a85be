"""The protocol of a learner, what most learners need, and the checks on a user's."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxgae.core import collectives
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import is_key, misfit
from jaxgae.core.spec import Spec
from jaxgae.core.types import (
    Heads,
    Metrics,
    Noise,
    Numbers,
    Params,
    PerDecision,
    PyTree,
    Sample,
    Scalar,
    Tree,
    Values,
)
from jaxgae.envs.driver import Sharing
from jaxgae.envs.parameters import with_parameters
from jaxgae.learners import faults
from jaxgae.learners.collector import Collector, Position
from jaxgae.learners.metrics import Measures, as_terms
from jaxgae.learners.optimizer import Objective, Optimizer
from jaxgae.learners.state import Hyperparameters, Settings, State
from jaxgae.learners.timing import Timing
from jaxgae.learners.trajectory import Trajectory, as_trajectory, credit_for
from jaxgae.learners.transition import Rollout, Transition
from jaxgae.models.agent import Agent, Choice, Context, Discounting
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

    def timing(self, hyper: Hyperparameters) -> Timing:
        return Timing.of(self.settings, hyper, self.spec.reward_at)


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

    def example(self) -> Transition:
        """Return one step [B] of a rollout as zeros, from which to make a replay buffer."""
        example = self.setup.collector.example()
        timing = Timing(
            discount_rate=0, trace_rate=0, use_durations=self.setup.settings.use_durations
        )
        return example.replace(timestep=timing.counted(example.timestep, jnp.bool_(False)))

    def outputs(self, state: State, batch: Transition) -> Outputs:
        """Run the model on the decisions of a batch of any shape, and score its `action`.

        Where the batch is a rollout [T, B] in its order, gradients flow through the memory too.
        """
        agent, context, sample = self.setup.agent, batch.context, _sample(self.setup, batch)

        def row_by_row() -> Outputs:
            outputs = _on_rows(self.setup, state, batch, context, sample)
            policy, actions = outputs.policy, agent.actions
            return outputs.replace(
                log_prob=actions.log_prob(policy, sample), entropy=actions.entropy(policy)
            )

        def in_order() -> Outputs:
            start = jax.tree.map(lambda x: x[0], context.memory)
            outputs = agent.unroll(state.weights, context.replace(memory=start), sample)
            return outputs.replace(memory=None)

        if batch.done.ndim != 2 or not jax.tree.leaves(context.memory):
            return row_by_row()
        joins = jax.tree.map(
            lambda a, b: (a[:-1] == b[1:]).all(), batch.next_memory, context.memory
        )
        return jax.lax.cond(jnp.array(jax.tree.leaves(joins)).all(), in_order, row_by_row)

    def next_outputs(self, state: State, batch: Transition) -> Outputs:
        """Run the model on the state that each step led to, even where it ended an episode."""
        return _on_rows(self.setup, state, batch, batch.next_context, None)

    def rewards(self, state: State, batch: Transition) -> PerDecision:
        """Return w r: each step's own payments, discounted to the moment of its decision.

        Under the average objective, each is charged the batch's reward rate for its duration.
        """
        steps, nothing = batch.timestep, jnp.zeros_like(batch.timestep.reward)
        return (
            _timing(self.setup, state)
            .centred_on(steps, nothing, nothing, batch.context.observed)
            .rewards(steps)
        )

    def td_errors(
        self, state: State, batch: Transition, value: Values, next_value: Values
    ) -> Values:
        """Return w r + gamma ** dt V' - V for a batch of any shape, with values in reward units.

        Gradients flow through `value` alone. A team's group reward counts, and under the average
        objective time is charged at the rate that makes the mean error 0.
        """
        credit, next_value = (
            credit_for(self.setup.agent.architecture),
            jax.lax.stop_gradient(next_value),
        )
        steps = credit.counted(_trajectory(self.setup, state, batch, value, next_value))
        timing = _timing(self.setup, state).centred_on(
            steps, value, next_value, credit.valued(steps.present)
        )
        return timing.td_errors(steps, value, next_value)

    def advantages(
        self, state: State, rollout: Rollout, value: Values, next_value: Values
    ) -> PerDecision:
        """Return time-aware GAE [T, B]: the sums of `td_errors` along the run's trace."""
        return jax.lax.stop_gradient(
            _trajectory(self.setup, state, rollout, value, next_value).advantages()
        )

    def descend(self, state: State, objective: Objective) -> tuple[State, Metrics]:
        """Take one step of the run's optimiser on `objective(params) -> (total, terms)`."""

        def checked(params: Params) -> tuple[Scalar, Metrics]:
            if not (isinstance(result := objective(params), tuple) and len(result) == 2):
                raise ConfigError("learner's objective must return a pair: (total, {name: scalar})")
            return result

        gradients, terms = jax.grad(checked, has_aux=True)(state.params)
        vector, unravel = ravel_pytree(state.params)
        vector, optimizer, terms = self.setup.optimizer.step(
            gradients, terms, vector, state.optimizer, state.hyperparameters
        )
        return state.replace(params=unravel(vector), optimizer=optimizer), terms

    def average(self, tree: Tree) -> Tree:
        """Average a tree over the devices that share the environments."""
        return collectives.average(tree)

    # What training asks

    def collect(self, state: State) -> tuple[Position, Rollout]:
        """Step every environment T times, with actions drawn as `explore` says."""
        explore_key, key = jax.random.split(state.key)
        hyper = state.hyperparameters.scheduled(self.setup.settings, state.iteration)
        explorer = state.replace(hyperparameters=hyper, key=explore_key)
        return self.setup.collector(explorer, state.env_parameters, state.position, key)

    def measured(self, rollout: Rollout) -> Context:
        """Return the contexts whose observations move the statistics."""
        return rollout.context

    def discounting(self, state: State) -> Discounting | None:
        """Return what a policy keeps of it, or None where a reward rate is charged but not known.

        The state may be several seeds', and on the host.
        """
        return None if self.setup.settings.objective == "average" else self._discounting(state)

    def _discounting(self, state: State, **charge: Numbers) -> Discounting:
        timing = self.setup.timing(state.hyperparameters)
        names = "discount_rate", "trace_rate", "lam_per", "use_durations"
        return Discounting(**{name: getattr(timing, name) for name in names}, **charge)

    def __str__(self) -> str:
        return type(self).__name__

    @property
    def identity(self) -> Hashable:
        """Equal for two learners that give the same programs, or None if that is unknown."""
        return None

    @property
    def vmappable(self) -> bool:
        """A user's function may call the host in ways that vmap refuses."""
        return False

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


LearnerFactory = Callable[..., Learner]


_LEARN = "learner.learn(state, rollout) -> (state, {name: scalar})"


class UserLearner(Learner):
    """A user's learner, with its mistakes named. It is made anew from any traced `kwargs`."""

    def __init__(
        self, setup: Setup, make: Callable[..., Learner], kwargs: Mapping, sharing: Sharing
    ) -> None:
        explorer = _Explorer(setup.agent, self.explore, sharing)
        self.setup = dataclasses.replace(setup, collector=setup.collector.with_actor(explorer))
        self._make, self._kwargs = make, kwargs
        self._as_given = self._made(kwargs)

    def __str__(self) -> str:
        return type(self._as_given).__name__

    def collect(self, state: State) -> tuple[Position, Rollout]:
        return self._call("collect", state)

    def init(self, state: State) -> State:
        with blamed("learner", "learner.init(state) -> state"):
            state = self._call("init", state)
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
            changed = self._call("explore", state, policy)
        if fault := misfit(changed, policy):
            raise ConfigError(f"in the policy that learner.explore returned, {fault}")
        return changed

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        counted = _timing(self.setup, state).counted(rollout.timestep, rollout.context.real)
        rollout = rollout.replace(timestep=counted)
        with blamed("learner", _LEARN):
            result = self._call("learn", state, rollout)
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

    def _call(self, method: str, state: State, *others: PyTree) -> PyTree:
        if not (traced := state.hyperparameters.kwargs):
            return getattr(self._as_given, method)(state, *others)
        inner = self._made(with_parameters(self._kwargs, traced))
        before = jax.tree.leaves(vars(inner))
        result = getattr(inner, method)(state, *others)
        if [*map(id, before)] != [*map(id, jax.tree.leaves(vars(inner)))]:
            raise ConfigError("a learner that changes its attributes needs plain kwargs")
        return result

    def _made(self, kwargs: Mapping) -> Learner:
        with blamed("learner", "learner(setup, **kwargs), with the kwargs of learner.kwargs"):
            inner = self._make(self.setup, **kwargs)
        if not isinstance(inner, Learner):
            raise ConfigError(f"learner must be a subclass of jaxgae.Learner, not {self._make!r}")
        if getattr(inner, "setup", None) is not self.setup:
            raise ConfigError(
                "learner's __init__ must take the setup first, and pass it to super()"
            )
        return inner


@dataclasses.dataclass
class _Explorer:
    """The actor of a user's learner, which is given the whole state."""

    agent: Agent
    explore: Callable[[State, Heads], Heads]
    sharing: Sharing
    compiled, identity = True, None

    def __call__(self, state: State, context: Context, noise: Noise) -> Choice:
        explore = self.sharing.narrowed(functools.partial(self.explore, state))
        return self.agent.decide(state.weights, context, noise, "sample", explore)


# Not methods, since a subclass may well have some of these names.


def _timing(setup: Setup, state: State) -> Timing:
    """Under a discount, a learner's values are whole: centring them is its own business."""
    timing = setup.timing(state.hyperparameters)
    return timing.replace(centres=timing.average)


def _trajectory(
    setup: Setup, state: State, batch: Transition, value: Values, next_value: Values
) -> Trajectory:
    agent = setup.agent
    shape = credit_for(agent.architecture).value_shape(batch.context)
    if not jnp.shape(value) == jnp.shape(next_value) == shape:
        raise ConfigError(
            f"learner's value and next_value must have the shape {shape}, not "
            f"{jnp.shape(value)} and {jnp.shape(next_value)}"
        )
    trajectory = as_trajectory(batch, agent, _timing(setup, state))
    return trajectory.replace(value=value, next_value=next_value)


def _on_rows(
    setup: Setup, state: State, batch: Transition, context: Context, sample: Sample | None
) -> Outputs:
    shape = batch.done.shape
    rows = jax.tree.map(
        lambda x: x.reshape(batch.done.size, *x.shape[len(shape) :]), (context, sample)
    )
    outputs = setup.agent.outputs(state.weights, *rows).replace(memory=None)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), outputs)


def _sample(setup: Setup, batch: Transition) -> Sample:
    """Clipping loses the raw draw, so that is kept wherever it still gives the action."""
    actions, shape = setup.agent.actions, batch.log_prob.shape

    def kept(drawn: jax.Array, gives: jax.Array, given: jax.Array) -> jax.Array:
        is_real = jnp.issubdtype(drawn.dtype, jnp.floating)
        return jnp.where(jnp.isclose(gives, given, atol=1e-4), drawn, given) if is_real else given

    each = actions.to_action(batch.sample), batch.action
    return jax.tree.map(kept, batch.sample, *(actions.to_sample(x, shape) for x in each))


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
