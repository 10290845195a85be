"""The recorded losses of a resumed run show that all its state came back, Adam's moments too.

They were recorded under other rules for the running averages, so `as_recorded` applies those.
"""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from jaxgae.core import collectives
from jaxgae.estimators.decay import decay, discounted_span
from jaxgae.learners.metrics import running_totals
from jaxgae.learners.ppo.advantages import RewardStream
from jaxgae.learners.timing import present_value
from jaxgae.models import encoder


@pytest.fixture
def as_recorded(monkeypatch):
    def apply(folder):
        lam = json.loads((folder / "config.json").read_text())["time"]["lam"]

        def centred(self, averages, rate, steps, *_):
            timing = self.reward_at if self.settings.use_durations else "start"
            rewards, averages = present_value(steps, rate, timing), averages.copy()
            if not self.settings.center_rewards:
                return averages, rewards
            for name in ("reward", "duration"):
                recent = 0.9 * averages[f"recent_{name}"] + getattr(steps, name).mean()
                averages[f"recent_{name}"] = recent
            earning = averages["recent_reward"] / averages["recent_duration"]
            return averages, rewards - earning * discounted_span(rate, steps.duration)

        def fitted(self, averages, running, rate, steps, rewards, targets, valued):
            settings, discounts = self.settings, decay(rate, steps.duration)
            if settings.objective == "average":
                spans = steps.duration if settings.lam_per == "time" else jnp.ones_like(rewards)
                discounts = lam**spans
            if settings.scale_rewards:
                running, returns = running_totals(running, rewards, steps.group_done, discounts)
                averages["batches"] += 1
                change = collectives.mean(returns**2, valued) - averages["mean_square"]
                averages["mean_square"] += change / averages["batches"]
            return averages, running, targets

        monkeypatch.setattr(RewardStream, "centred", centred)
        monkeypatch.setattr(RewardStream, "fitted", fitted)
        monkeypatch.setattr(encoder, "_TOO_WIDE", np.inf)
        return folder

    return apply
