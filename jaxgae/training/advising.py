"""Warnings that a run's own data give rise to, each said once."""

import warnings
from collections.abc import Iterable

import numpy as np

from jaxgae.learners.advice import settings_warnings
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.measures import COUNT, describe_unreported
from jaxgae.learners.state import Start
from jaxgae.learners.strays import describe_stray


class Adviser:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._told: set[str] = set()

    def on_chunk(self, log: dict[str, np.ndarray]) -> None:
        space = self._algorithm.agent.observation_space
        self.tell(describe_stray(space, part) for part in set(log["stray_part"]) - {-1})

    def on_first_chunk(self, log: dict[str, np.ndarray], start: Start) -> None:
        algorithm = self._algorithm
        duration = float(log["duration"].mean())
        self.tell(settings_warnings(algorithm.settings, start.hyperparameters, duration))
        self.tell(
            describe_unreported(measure, "in the first steps")
            for name, measure in algorithm.measures.items()
            if not log[COUNT + name].any()
        )

    def tell(self, advice: Iterable[str]) -> None:
        for text in advice:
            if text not in self._told:
                self._told.add(text)
                warnings.warn(text, stacklevel=2)
