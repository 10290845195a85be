"""One episode as a GIF."""

from pathlib import Path

import jax
import numpy as np
from PIL import Image

from jaxgae.core.errors import ConfigError
from jaxgae.core.programs import Program
from jaxgae.core.types import Key, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.learners.actors import Actor
from jaxgae.learners.collector import Collector
from jaxgae.storage.folder import replacing

_MOST_FRAMES, _FRAME_MILLISECONDS = 1000, 40


def film(
    driver: Driver,
    actor: Actor,
    weights: PyTree,
    key: Key,
    path: Path,
) -> None:
    """Draw the state at each decision of the first environment's first episode."""
    collector = Collector(driver, actor, 1)
    step = Program(collector.__call__, collector.identity) if collector.compiled else collector
    start_key, *keys = jax.random.split(key, 1 + _MOST_FRAMES)
    position, frames = collector.start(driver.parameters, start_key), []
    for step_key in keys:
        frame = np.asarray(driver.render(position.env))
        if frame.ndim != 3:
            raise ConfigError(
                "this environment does not render. A JAX environment needs a render(state) method, "
                'and a Python one render_mode="rgb_array". For a built-in classic task, use '
                "Gymnasium's version, as in env.id=gymnasium:CartPole-v1"
            )
        frames.append(Image.fromarray(frame.astype(np.uint8)).convert("RGB").quantize())
        position, rows = step(weights, driver.parameters, position, step_key)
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
