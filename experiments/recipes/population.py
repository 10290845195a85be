"""Population-based training on the functional core: the worse half copies the better and mutates.

python -m experiments.recipes.population
"""

import jax
import jax.numpy as jnp

import jaxgae

# Only the last of these is large enough to learn within the run.
FIRST_RATES = jnp.array([1e-7, 1e-6, 1e-5, 3e-3])


def with_learning_rates(states, rates: jax.Array):
    return states.replace(hyperparameters=states.hyperparameters.replace(learning_rate=rates))


def main(generations: int = 12) -> list[float]:
    """Return the exact reward rate of each member's policy on JobSelection, where 4/3 is best."""
    overrides = "env.num_envs=16", "network.hidden=[16]", "learner.learning_rate_schedule=constant"
    algorithm = jaxgae.make_algorithm(jaxgae.Config.load("job_selection", *overrides))
    size, kept = len(FIRST_RATES), len(FIRST_RATES) // 2

    def train(state):
        state, metrics = jax.lax.scan(lambda state, _: algorithm.step(state), state, length=4)
        return state, metrics["reward"].sum() / metrics["duration"].sum()

    @jax.jit
    def generation(states, key):
        states, scores = jax.vmap(train)(states)
        parents = jnp.tile(jnp.argsort(-scores)[:kept], 2)
        states = jax.tree.map(lambda leaf: leaf[parents], states)
        # Each parent stays, and has one child with a larger or a smaller rate.
        factors = jnp.append(jnp.ones(kept), jnp.array([1.5, 0.7]))
        states = with_learning_rates(states, states.hyperparameters.learning_rate * factors)
        # A child that kept its parent's key would meet the same offers.
        return states.replace(key=jax.random.split(key, size))

    first, *keys = jax.random.split(jax.random.key(0), 1 + generations)
    states = jax.jit(jax.vmap(algorithm.init))(jax.random.split(first, size))
    states = with_learning_rates(states, FIRST_RATES)
    for key in keys:
        states = generation(states, key)

    def exact_rate(member: int) -> float:
        policy = algorithm.policy(jax.tree.map(lambda leaf: leaf[member], states))
        tables, chances = jaxgae.envs.JobSelection().tables(), policy.probabilities([0, 1, 2])
        return jaxgae.exact.evaluate(tables, chances, objective="average").reward_rate

    return list(map(exact_rate, range(size)))


if __name__ == "__main__":
    print("reward rates:", main())
