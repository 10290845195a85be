"""Per-step PPO on CartPole in plain JAX and Optax: a peer that needs no other package.

It has jaxgae's default settings and normalises observations. It does less than jaxgae: it has no
durations, scaled rewards, checks or metrics, and it treats the time limit as a termination.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgae.envs import CartPole

ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 128, 4, 4
GAMMA, LAM, CLIP = 0.99, 0.95, 0.2
ENV = CartPole()
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5))

Layers = list[tuple[jax.Array, jax.Array]]
Arrays = dict[str, jax.Array]


class State(NamedTuple):
    params: dict[str, Layers]
    optimizer: Any
    moments: jax.Array
    iteration: jax.Array
    carts: jax.Array
    ages: jax.Array
    key: jax.Array


def init(key: jax.Array, num_envs: int) -> State:
    def layers(key: jax.Array, outputs: int, last_gain: float) -> Layers:
        shapes = (4, 64, 2**0.5), (64, 64, 2**0.5), (64, outputs, last_gain)
        return [
            (gain * jax.random.normal(own, (rows, width)) / rows**0.5, jnp.zeros(width))
            for own, (rows, width, gain) in zip(jax.random.split(key, 3), shapes, strict=True)
        ]

    actor, critic, starting, key = jax.random.split(key, 4)
    params = {"actor": layers(actor, 2, 0.01), "critic": layers(critic, 1, 1.0)}
    moments = jnp.stack([jnp.zeros(4), jnp.ones(4)])
    carts, ages = new_carts(starting, num_envs), jnp.zeros(num_envs, jnp.int32)
    return State(params, OPTIMIZER.init(params), moments, jnp.int32(0), carts, ages, key)


def new_carts(key: jax.Array, count: int) -> jax.Array:
    return jax.vmap(ENV.reset)(jax.random.split(key, count))[0]


def network(layers: Layers, x: jax.Array) -> jax.Array:
    for index, (kernel, bias) in enumerate(layers):
        x = (jnp.tanh(x) if index else x) @ kernel + bias
    return x


def log_probabilities(params: dict[str, Layers], seen: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(network(params["actor"], seen))


def advantages(deltas: jax.Array, traces: jax.Array) -> jax.Array:
    def back(later: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = row[0] + row[1] * later
        return total, total

    return jax.lax.scan(back, jnp.zeros_like(deltas[0]), (deltas, traces), reverse=True)[1]


def collect(state: State, key: jax.Array) -> tuple[State, Arrays]:
    mean, squares = state.moments

    def normalised(carts: jax.Array) -> jax.Array:
        return (carts - mean) / jnp.sqrt(squares - mean**2 + 1e-8)

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, Arrays]:
        (carts, ages), (acting, starting) = carry, jax.random.split(key)
        logs = log_probabilities(state.params, normalised(carts))
        action = jax.random.categorical(acting, logs)
        after, outcome = jax.vmap(ENV.step, (None, 0, 0))(key, carts, action)
        done = outcome.terminated | (ages + 1 == ENV.max_episode_steps)
        after = jnp.where(done[:, None], new_carts(starting, len(carts)), after)
        row = {"seen": carts, "action": action, "logs": logs, "done": done}
        return (after, jnp.where(done, 0, ages + 1)), row

    keys = jax.random.split(key, ROLLOUT_STEPS)
    (carts, ages), rows = jax.lax.scan(step, (state.carts, state.ages), keys)
    seen = normalised(jnp.concatenate([rows["seen"], carts[None]]))
    values, discounts = network(state.params["critic"], seen)[..., 0], GAMMA * ~rows["done"]
    # Each step pays 1 - gamma, so that values stay below 1.
    advantage = advantages(1 - GAMMA + discounts * values[1:] - values[:-1], LAM * discounts)
    new = jnp.stack([rows["seen"], rows["seen"] ** 2]).mean((1, 2))
    moments = state.moments + (new - state.moments) / (state.iteration + 1)
    rows |= {"seen": seen[:-1], "advantage": advantage, "target": advantage + values[:-1]}
    return state._replace(carts=carts, ages=ages, moments=moments), rows


def loss(params: dict[str, Layers], rows: Arrays) -> jax.Array:
    logs = log_probabilities(params, rows["seen"])
    ratio = jnp.exp(((logs - rows["logs"]) * jax.nn.one_hot(rows["action"], 2)).sum(-1))
    advantage = jax.nn.standardize(rows["advantage"], epsilon=1e-12)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    error = network(params["critic"], rows["seen"])[:, 0] - rows["target"]
    return (0.25 * error**2 - gain + 0.01 * (jnp.exp(logs) * logs).sum(-1)).mean()


def iterate(state: State, _: None = None) -> tuple[State, jax.Array]:
    """Collect a rollout and learn from it. Also return the share of steps that end an episode."""
    key, collecting, shuffling = jax.random.split(state.key, 3)
    state, rows = collect(state, collecting)
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rows)

    def update(carry: tuple, minibatch: Arrays) -> tuple[tuple, None]:
        params, optimizer = carry
        changes, optimizer = OPTIMIZER.update(jax.grad(loss)(params, minibatch), optimizer)
        return (optax.apply_updates(params, changes), optimizer), None

    def epoch(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        order = jax.random.permutation(key, len(rows["done"])).reshape(MINIBATCHES, -1)
        return jax.lax.scan(update, carry, jax.tree.map(lambda x: x[order], rows))

    keys = jax.random.split(shuffling, EPOCHS)
    (params, optimizer), _ = jax.lax.scan(epoch, (state.params, state.optimizer), keys)
    new = {"params": params, "optimizer": optimizer, "iteration": state.iteration + 1, "key": key}
    return state._replace(**new), rows["done"].mean()
