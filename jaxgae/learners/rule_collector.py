"""The rollout of a rule in a JAX environment: Python chooses, and one call does the rest."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core import spaces
from jaxgae.core.backend import compiler_options
from jaxgae.core.programs import Program, identity_of
from jaxgae.core.records import Record, static
from jaxgae.core.transfers import Packing, Shapes, on_device, shapes_in
from jaxgae.core.types import Action, EnvParameters, Key, Noise, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.learners.collector import Actor, Collector, Position, RuleActor
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Choice, Context
from jaxgae.policies.tree import Tree, TreeArrays, inputs_of


def collector_for(driver: Driver, actor: Actor, steps: int) -> Collector:
    """Return a collector for an actor that may be a rule."""
    if driver.compiled and isinstance(actor, RuleActor):
        return RuleCollector(driver, actor, steps)
    return Collector(driver, actor, steps)


class RuleCollector(Collector):
    """It meets the very episodes that a compiled actor would, given the same key."""

    def __init__(self, driver: Driver, actor: RuleActor, steps: int) -> None:
        super().__init__(driver, actor, steps)
        self.compiled, self._rule = False, actor.rule

        def draw(parameters: EnvParameters, key: Key, rows: jax.Array, groups: PyTree) -> PyTree:
            _, env_noise = self._draw_noise(parameters, key, rows, groups)
            return driver.using(parameters).draw_pool(key), env_noise

        def step(fixed: PyTree, index: jax.Array, position: Position, action: Action) -> PyTree:
            weights, parameters, pool, noise = fixed
            current = driver.using(parameters).with_pool(pool)
            choice = actor.as_choice(weights, position.context, action)
            noise = jax.tree.map(lambda rows: rows[index], noise)
            stepped = current.receive(current.send(position.env, choice.action, noise))
            position, row = self._recorded(position.context, choice, *stepped)
            return index + 1, position, _Packed.of(row)

        # Those of a policy's evaluation. With less effort, XLA would round differently.
        options = compiler_options(1)
        self._draw = Program(draw, self.identity, compiler_options=options)
        self._step = Program(step, self.identity, compiler_options=options)

    def __call__(
        self,
        given: PyTree,
        parameters: EnvParameters,
        position: Position,
        key: Key,
        groups: jax.Array | None = None,
    ) -> tuple[Position, Rollout]:
        drawn = self._draw(parameters, key, position.context.first, groups)
        fixed = *on_device((given, parameters)), *drawn
        index, rows, step = np.int32(0), [], None
        for _ in range(self._steps):
            action = self._rule(position.context)
            step = step or self._step.at(fixed, index, position, action)
            index, position, row = step(fixed, index, position, action)
            rows.append(row)
        return position, self._standing_alone(_stacked(rows), jax.device_get(position.context))


class JittedRuleActor:
    """A jitted rule inside the compiled rollout, where it is given its parameters as data.

    Nothing checks its actions there, so a result that counts must come from a `RuleActor`.
    """

    compiled = True

    def __init__(self, actor: RuleActor, function: Callable) -> None:
        self.agent, self._as_choice, self._function = actor.agent, actor.as_choice, function
        self.identity = object()

    def __call__(self, parameters: PyTree, context: Context, noise: Noise) -> Choice:
        actions, batch, mask = self.agent.actions, context.first.shape, context.action_mask
        if mask is None and actions.num_choices:
            mask = jnp.ones((*batch, actions.num_choices), bool)
        rule: Callable = functools.partial(self._function, **parameters)
        for _ in batch:
            rule = jax.vmap(rule)

        def conformed(leaf: spaces.Leaf, chosen: PyTree) -> jax.Array:
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            return jax.lax.reshape(chosen, batch + leaf.shape).astype(dtype)

        action = spaces.map_leaves(conformed, actions.space, rule(context.observation, mask))
        return self._as_choice(None, context, action)


class TreeActor:
    """A decision tree inside the compiled rollout. It is given as arrays, so all share programs."""

    compiled = True

    def __init__(self, actor: RuleActor, tree: Tree) -> None:
        self.agent, self._as_choice = actor.agent, actor.as_choice
        self._seen, self._parts = tree.inputs.space, tree.parts
        self.identity = identity_of(self.agent.identity, "tree", spaces.identity(self._seen))

    def __call__(self, arrays: TreeArrays, context: Context, noise: Noise) -> Choice:
        inputs = inputs_of(self._seen, context.observation, context.first.shape, jnp)
        return self._as_choice(None, context, arrays.act(self._parts, inputs, context.action_mask))


class _Packed(Record):
    """A tree as one vector, since each array that a call returns has a cost of its own."""

    words: jax.Array
    structure: PyTree = static()
    shapes: Shapes = static()

    @classmethod
    def of(cls, tree: PyTree) -> "_Packed":
        leaves, structure = jax.tree.flatten(tree)
        shapes = shapes_in(leaves)
        return cls(words=Packing(shapes).pack_traced(leaves), structure=structure, shapes=shapes)


def _stacked(rows: list[_Packed]) -> PyTree:
    unpack = Packing(rows[0].shapes).unpack
    columns = zip(*(unpack(np.asarray(row.words)) for row in rows), strict=True)
    return rows[0].structure.unflatten(map(np.array, columns))
