"""One episode as a GIF."""

from pathlib import Path

import jax
import numpy as np
from PIL import Image

from jaxgae.distributions import Exploration
from jaxgae.envs.batched import Environments
from jaxgae.errors import ConfigError
from jaxgae.learn.rollout import Rollout
from jaxgae.networks.agent import Agent, Weights
from jaxgae.run.folder import replacing

_MOST_FRAMES, _FRAME_MILLISECONDS = 1000, 40


def film(
    envs: Environments,
    agent: Agent,
    weights: Weights,
    exploration: Exploration,
    key: jax.Array,
    path: Path,
) -> None:
    """Draw the state at each decision of the first environment's first episode."""
    rollout = Rollout(envs, agent, 1, exploration)
    step = rollout if envs.on_host else jax.jit(rollout.__call__)
    start_key, *keys = jax.random.split(key, 1 + _MOST_FRAMES)
    state, frames = rollout.start(start_key), []
    for step_key in keys:
        frame = np.asarray(envs.render(state.env))
        if frame.ndim != 3:
            raise ConfigError(
                "this environment does not render. A JAX environment needs a render(state) method, "
                'and a Python one render_mode="rgb_array". For a built-in classic task, use '
                "Gymnasium's version, as in env.id=gymnasium:CartPole-v1"
            )
        frames.append(Image.fromarray(frame.astype(np.uint8)).convert("RGB").quantize())
        state, rows = step(weights, state, step_key)
        if rows.done[0, 0]:
            break
    with replacing(path) as partial:
        frames[0].save(
            partial,
            "GIF",
            save_all=True,
            append_images=frames[1:],
            duration=_FRAME_MILLISECONDS,
            loop=0,
        )
