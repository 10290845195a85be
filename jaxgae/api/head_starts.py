"""Starting a run from a rule, by imitating it first."""

import dataclasses
import functools
import warnings

import jax
import numpy as np

from jaxgae.api.parts import Parts
from jaxgae.api.plan import advantages_of
from jaxgae.config import Config
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.collector import RuleCollector
from jaxgae.learners.faults import raise_fault
from jaxgae.learners.optimizer import Optimizer
from jaxgae.learners.ppo.imitation import Imitation, imitation_loss
from jaxgae.learners.ppo.loss import policy_gradient
from jaxgae.learners.ppo.update import Update
from jaxgae.policies.rules import Rule, rule_for
from jaxgae.reports.progress import wait_display

_STEPS, _LEAST_ROLLOUTS = 2**16, 16
_LEARNING_RATE, _LEAST_GRADIENT_STEPS = 5e-3, 2048
_POOR_AGREEMENT = 0.8


def give_head_start(
    algorithm: Algorithm, config: Config, parts: Parts, progress: bool | None
) -> None:
    """If `start_from` is a rule, give every seed the weights of a policy that imitates it."""
    parts = parts.completed(config)
    if not callable(function := parts.start_from):
        return
    each = algorithm.steps_per_iteration
    rollouts = -(-(config.learner.imitation_steps or max(_STEPS, _LEAST_ROLLOUTS * each)) // each)
    pupil = _pupil(algorithm, parts, rule_for(function, algorithm.driver.spec), rollouts)
    state = (jax.jit(pupil.init) if pupil.driver.compiled else pupil.init)(jax.random.key(0))
    with wait_display("imitating the rule", progress) as show:
        for done in range(rollouts):
            state, metrics = pupil.step(state)
            steps = done * algorithm.settings.rollout_steps
            raise_fault(np.asarray(metrics["fault"]), steps, "while imitating the rule")
            show((done + 1) / rollouts)
    if (agreement := float(metrics["agreement"])) < _POOR_AGREEMENT:
        warnings.warn(
            f"after imitation the policy agrees with the rule on only {agreement:.0%} of its "
            "decisions: raise learner.imitation_steps, or widen network.hidden",
            stacklevel=4,
        )
    algorithm.starts = [algorithm.starts[0].replace(weights=jax.device_get(state.weights))]


def _pupil(algorithm: Algorithm, parts: Parts, rule: Rule, rollouts: int) -> Algorithm:
    """Imitation is supervised, so it takes many more and larger steps than PPO may."""
    driver, agent, settings = algorithm.driver, algorithm.agent, algorithm.settings
    epochs = -(-_LEAST_GRADIENT_STEPS // (rollouts * settings.minibatches))
    settings = dataclasses.replace(
        settings, epochs=max(epochs, 4), learning_rate_schedule="linear", restarts=False
    )
    setup = dataclasses.replace(
        algorithm.learner.setup, settings=settings, optimizer=Optimizer(), measures={}, warm=False
    )
    learner = Imitation(
        setup,
        advantages_of(setup, parts),
        Update(setup, functools.partial(imitation_loss, agent.actions), policy_gradient),
        rule,
        RuleCollector(driver, agent, settings.rollout_steps, rule),
    )
    start = algorithm.starts[0]
    hyper = start.hyperparameters.replace(
        learning_rate=_LEARNING_RATE, iterations=float(rollouts), target_kl=None, value_clip=None
    )
    return Algorithm(driver, learner, [start.replace(hyperparameters=hyper)], vmappable=False)
