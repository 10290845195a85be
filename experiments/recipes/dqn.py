"""Another learner: double DQN with a replay buffer, discounted by time, for a Discrete action.

The model is read as a duelling network, Q = V + logits - max(logits). So the greedy policy takes
the best Q and its value is max Q, and a stored policy needs nothing from this file.

python -m experiments.recipes.dqn
jaxgae train job_selection learner.id=python:experiments.recipes.dqn:DoubleDQN
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

import jaxgae


@dataclasses.dataclass
class DoubleDQN(jaxgae.Learner):
    epsilon: float = 0.3
    value_scale: float = 20.0
    target_rate: float = 0.2
    updates: int = 32
    # These two count steps of each environment.
    capacity: int = 4096
    batch_size: int = 16

    def init(self, state):
        steps = jax.tree.map(lambda x: jnp.repeat(x[:, None], self.capacity, 1), self.example())
        buffer = {"steps": steps, "count": jnp.zeros(len(steps.done), int)}
        units = state.units.replace(scale=self.value_scale)
        return state.replace(units=units, shared=state.params, per_environment=buffer)

    def explore(self, state, logits):
        greedy = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])
        return jnp.log((1 - self.epsilon) * greedy + self.epsilon / logits.shape[-1] + 1e-12)

    def learn(self, state, rollout):
        buffer, length = state.per_environment, len(rollout.done)
        places = (buffer["count"][0] + jnp.arange(length)) % self.capacity
        steps = jax.tree.map(
            lambda x, new: x.at[:, places].set(new.swapaxes(0, 1)), buffer["steps"], rollout
        )
        count = buffer["count"] + length

        def update(state, key):
            chosen = jax.random.randint(
                key, (self.batch_size,), 0, count[0].clip(max=self.capacity)
            )
            batch = jax.tree.map(lambda x: x[:, chosen], steps)
            # The network chooses the next action, and its slow copy values it.
            best = self.next_outputs(state, batch).policy.argmax(-1)
            next_q = self.q(self.next_outputs(state.replace(params=state.shared), batch), best)

            def objective(params):
                outputs = self.outputs(state.replace(params=params), batch)
                q = self.q(outputs, batch.action - self.setup.spec.action_space.start)
                loss = batch.mean((self.td_errors(state, batch, q, next_q) / self.value_scale) ** 2)
                return loss / 2, {"value_loss": loss / 2}

            state, log = self.descend(state, objective)
            target = optax.incremental_update(state.params, state.shared, self.target_rate)
            return state.replace(shared=target), log

        state, log = jax.lax.scan(update, state, jax.random.split(state.key, self.updates))
        state = state.replace(per_environment={"steps": steps, "count": count})
        return state, {name: values.mean() for name, values in log.items()}

    def q(self, outputs, choice):
        logit = jnp.take_along_axis(outputs.policy, choice[..., None], axis=-1)[..., 0]
        return self.value_scale * (outputs.value + logit - outputs.policy.max(-1))


if __name__ == "__main__":
    config = jaxgae.Config.load("job_selection", "total_steps=131072")
    policy = jaxgae.train(config, learner=DoubleDQN).policy()
    print("accepts each type of job:", policy.act([0, 1, 2])[0], "values:", policy.value([0, 1, 2]))
