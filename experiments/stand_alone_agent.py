"""A whole actor-critic in plain JAX that takes only `gae` from jaxgae.

A server is offered jobs that pay 4, 6 or 10 and keep it busy for 1, 10 or 40 units of time. The
best policy accepts only the first kind; an agent that ignored durations would accept them all.
"""

import jax
import jax.numpy as jnp

from jaxgae import gae

SHARES, PAY, WORK = jnp.array([[0.5, 0.3, 0.2], [4, 6, 10], [1, 10, 40]])
STEPS, SERVERS = 32, 64

Tables = dict[str, jax.Array]


def improve(tables: Tables, key: jax.Array) -> tuple[Tables, jax.Array]:
    """Collect a batch and take one gradient step. Also return the batch's reward rate."""
    offer_key, action_key, wait_key = jax.random.split(key, 3)
    offers = jax.random.choice(offer_key, 3, (STEPS + 1, SERVERS), p=SHARES)
    now, following = offers[:-1], offers[1:]
    accepted = jax.random.bernoulli(action_key, jax.nn.sigmoid(tables["logit"][now]))
    rewards = accepted * PAY[now]
    durations = accepted * WORK[now] + jax.random.exponential(wait_key, now.shape)

    values, next_values = tables["value"][now], tables["value"][following]
    advantages, targets = gae(
        rewards, values, next_values, durations=durations, gamma=0.98, lam=0.9
    )

    def loss(tables: Tables) -> jax.Array:
        log_prob = jax.nn.log_sigmoid(jnp.where(accepted, 1, -1) * tables["logit"][now])
        return jnp.mean((tables["value"][now] - targets) ** 2 - 0.2 * log_prob * advantages)

    tables = jax.tree.map(jnp.subtract, tables, jax.grad(loss)(tables))
    return tables, rewards.sum() / durations.sum()


@jax.jit
def train(key: jax.Array) -> tuple[Tables, jax.Array]:
    start = {"logit": jnp.zeros(3), "value": jnp.zeros(3)}
    return jax.lax.scan(improve, start, jax.random.split(key, 1000))


if __name__ == "__main__":
    tables, rates = train(jax.random.key(0))
    print("chance of accepting each kind:", jax.nn.sigmoid(tables["logit"]).round(2))
    print(f"reward rate: {rates[-100:].mean():.3f}, of at best 1.333")
