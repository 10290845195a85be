"""Another surrogate: a quadratic penalty on the ratio in place of PPO's clip.

Beyond its clip PPO has no gradient, so nothing brings a ratio back. This objective is highest
where the ratio is 1 + clip for a good action, or 1 - clip for a bad one.

python -m experiments.recipes.surrogate
jaxgae train job_selection learner.loss=python:experiments.recipes.surrogate:quadratic_loss
"""

import jax
import jax.numpy as jnp

import jaxgae


def quadratic_surrogate(ratio: jax.Array, advantage: jax.Array, clip: jax.Array) -> jax.Array:
    return ratio * advantage - jnp.abs(advantage) * (ratio - 1) ** 2 / (2 * clip)


def quadratic_loss(minibatch) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Swap one term of the default loss, and so keep its critic, baseline and entropy bonus."""
    total, terms = jaxgae.default_loss(minibatch)
    ratio, clip = jnp.exp(minibatch.log_ratio), minibatch.hyperparameters.clip
    policy_loss = -minibatch.mean(quadratic_surrogate(ratio, minibatch.advantage, clip))
    return total - terms["policy_loss"] + policy_loss, {**terms, "policy_loss": policy_loss}


def main() -> list[int]:
    config = jaxgae.Config.load("job_selection", "total_steps=131072", "eval.max_steps=100")
    return jaxgae.train(config, loss=quadratic_loss).policy().act([0, 1, 2])[0].tolist()


if __name__ == "__main__":
    print("accepts each type of job:", main())
