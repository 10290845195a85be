"""JSSEnv with its own observation, mask and reward, on Taillard's first instance."""

import importlib.resources
from typing import Any

import gymnasium
import numpy as np

CONFIG = "tests/suites/jssenv.toml"


class Seeded(gymnasium.Wrapper):
    """JSSEnv's `reset` takes no seed and gives no `info`, and its steps do not tell the time."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self.env.reset(), {"clock": 0}

    def step(self, action: int) -> tuple:
        *outcome, _ = self.env.step(action)
        return *outcome, {"clock": self.env.current_time_step}


def instance_file(name: str) -> str:
    return str(importlib.resources.files("JSSEnv") / "envs" / "instances" / name)


def make(instance: str = "ta01") -> gymnasium.Env:
    from JSSEnv.envs import JssEnv

    return Seeded(JssEnv({"instance_path": instance_file(instance)}))


def longest_waiting(observation: dict, mask: np.ndarray) -> int:
    """First come, first served. Column 5 is the time since a job's last operation."""
    return int(np.append(np.where(mask[:-1], observation["real_obs"][:, 5], -1), -0.5).argmax())
