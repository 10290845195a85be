"""An auxiliary head: a model that also predicts how long each action takes, and a loss for it.

python -m experiments.recipes.duration_head
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxgae


class WithDurations(nn.Module):
    def setup(self) -> None:
        self.torso = nn.Sequential([nn.Dense(32), nn.tanh])
        self.value_head, self.duration_head = nn.Dense(1), nn.Dense(2)

    @nn.compact
    def __call__(self, inputs) -> dict[str, jax.Array]:
        hidden = self.torso(inputs.features)
        return {
            "policy": inputs.heads(hidden),
            "value": self.value_head(hidden)[..., 0],
            "log_durations": self.duration_head(hidden),
        }

    def durations(self, features: jax.Array) -> jax.Array:
        return jnp.exp(self.duration_head(self.torso(features)))


def with_duration_loss(minibatch) -> tuple[jax.Array, dict[str, jax.Array]]:
    total, terms = jaxgae.default_loss(minibatch)
    each = minibatch.extras["log_durations"]
    log_mean = jnp.take_along_axis(each, minibatch.action[..., None], axis=-1)[..., 0]
    # An exponential law's log-likelihood: best at the true mean, and the same in any unit.
    error = minibatch.mean(log_mean + minibatch.duration * jnp.exp(-log_mean))
    return total + error, {**terms, "duration_loss": error}


def main() -> jax.Array:
    """Return the predicted durations [type of job, reject or accept]."""
    overrides = "total_steps=131072", "eval.max_steps=100", "learner.learning_rate=3e-3"
    # Only the actions that are taken can be timed, so keep trying the bad ones.
    overrides += "learner.entropy_weight=2", "learner.entropy_schedule=constant"
    config, model = jaxgae.Config.load("job_selection", *overrides), WithDurations()
    policy = jaxgae.train(config, model=model, loss=with_duration_loss).policy()
    return model.apply({"params": policy.params}, jnp.eye(3), method="durations")


if __name__ == "__main__":
    print(main())
