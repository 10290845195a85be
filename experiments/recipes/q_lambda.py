"""Another learner: Watkins's Q(lambda), discounted by time, for one agent with a Discrete action.

The model is read as a duelling network, Q = V + logits - max(logits). So the greedy policy takes
the best Q and its value is max Q, and a stored policy needs nothing from this file.

python -m experiments.recipes.q_lambda
jaxgae train job_selection learner.id=python:experiments.recipes.q_lambda:QLambda
"""

import dataclasses

import jax
import jax.numpy as jnp

import jaxgae


@dataclasses.dataclass
class QLambda(jaxgae.Learner):
    epsilon: float = 0.3
    value_scale: float = 20.0

    def init(self, state):
        return state.replace(units=state.units.replace(scale=self.value_scale))

    def explore(self, state, logits):
        """Epsilon-greedy, with epsilon falling to 0 over the run."""
        epsilon, allowed = self.epsilon * (1 - state.progress), logits > -1e30
        greedy = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])
        return jnp.log((1 - epsilon) * greedy + epsilon / allowed.sum(-1, keepdims=True) + 1e-12)

    def learn(self, state, rollout):
        steps, hyper, settings = rollout.timestep, state.hyperparameters, self.setup.settings
        before = self.outputs(state, rollout)
        taken = rollout.action[..., None] - self.setup.spec.action_space.start
        # What follows an exploring action says nothing of the greedy policy, so the trace ends.
        explores_next = jnp.roll(taken[..., 0] != before.policy.argmax(-1), -1, axis=0)
        targets = jaxgae.lambda_returns(
            self.rewards(state, rollout) / self.value_scale,
            before.value,
            self.next_outputs(state, rollout).value,
            durations=steps.duration,
            terminated=steps.terminated,
            truncated=steps.truncated | explores_next,
            discount_rate=hyper.discount_rate,
            lam=jnp.exp(-hyper.trace_rate),
            lam_per=settings.lam_per,
        )

        def objective(params):
            outputs = self.outputs(state.replace(params=params), rollout)
            chosen = jnp.take_along_axis(outputs.policy, taken, axis=-1)[..., 0]
            error = rollout.mean((outputs.value + chosen - outputs.policy.max(-1) - targets) ** 2)
            return error / 2, {"value_loss": error / 2}

        state, log = jax.lax.scan(
            lambda x, _: self.descend(x, objective), state, length=settings.epochs
        )
        return state, {name: values.mean() for name, values in log.items()}


if __name__ == "__main__":
    policy = jaxgae.train("job_selection", learner=QLambda).policy()
    print("accepts each type of job:", policy.act([0, 1, 2])[0], "values:", policy.value([0, 1, 2]))
