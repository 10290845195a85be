"""How closely one chooser follows another: in its actions, and in the gain that it keeps."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgae.core.numbers import number
from jaxgae.core.types import PyTree
from jaxgae.evaluation.evaluator import Evaluator
from jaxgae.evaluation.scores import Ratio, half_width
from jaxgae.evaluation.tally import Tally
from jaxgae.learners.distillation import Examples, region_of
from jaxgae.learners.teacher import Reservoir
from jaxgae.policies.tree import Parts, Tree, name_of

# Two continuous actions agree within this share of the range that the teacher uses.
_TOLERANCE = 0.05
_MOST_DIFFERENCES = 10


class Sampler(Evaluator):
    """Also keeps a sample of the decisions that it meets, in `reservoir`."""

    def __init__(self, reservoir: Reservoir, *arguments: Any) -> None:
        super().__init__(*arguments, kept=np.iinfo(np.int32).max)  # type: ignore[misc]
        self.reservoir = reservoir

    def _record(self, tally: Tally, block: PyTree, steps: int) -> None:
        super()._record(tally, block, steps)
        self.reservoir.add(block[-1])


@dataclasses.dataclass(frozen=True)
class Audit:
    """N decisions, with what was done in each, and what the teacher would have done."""

    choices: np.ndarray
    numbers: np.ndarray
    taught: Examples
    parts: Parts

    @property
    def is_open(self) -> np.ndarray:
        """Flag the decisions in which the mask leaves a choice."""
        has_choice = self.taught.allowed.sum(1) > len(self.parts.spans)
        return has_choice | bool(self.numbers.size)

    @property
    def agreement(self) -> float:
        parted = (self.choices != self.taught.choices).any(1) | self._directions.any(1)
        return float(1 - parted.sum() / max(self.is_open.sum(), 1))

    def differences(self, tree: Tree) -> list[dict[str, Any]]:
        """List the commonest ways of parting, in the tree's words. The teacher is the "policy"."""
        found, total = [], self.is_open.sum()
        partings = sorted(self._partings(), key=lambda each: -each[0].sum())
        for parted, among, done, taught in partings[:_MOST_DIFFERENCES]:
            path, inside = region_of(self.taught.inputs[among], parted[among])
            hits = (inside & parted[among]).sum()
            found.append(
                {
                    "share": float(parted.sum() / total),
                    "rule": done,
                    "policy": taught,
                    "where": tree.region_text(path),
                    "covered": float(hits / parted.sum()),
                }
            )
        return found

    @property
    def _directions(self) -> np.ndarray:
        """[N, entries] 1 where the teacher's number is the higher, and -1 where it is the lower."""
        gaps = self.taught.numbers - self.numbers
        slack = _TOLERANCE * np.ptp(self.taught.numbers, axis=0) + 1e-5 * abs(self.numbers)
        return np.sign(gaps) * (abs(gaps) > slack)

    def _partings(self) -> Iterator[tuple[np.ndarray, np.ndarray, str, str]]:
        """Yield the rows of each, the rows in which it could have happened, and both actions."""
        branches = self.parts.texts, self.parts.spans, self.choices.T, self.taught.choices.T
        for texts, span, done, taught in zip(*branches, strict=True):
            pairs, counts = np.unique(
                np.c_[done, taught][done != taught], axis=0, return_counts=True
            )
            for own, other in pairs[np.argsort(-counts, kind="stable")[:_MOST_DIFFERENCES]]:
                among = (done == own) & self.taught.allowed[:, span.start + other]
                yield among & (taught == other), among, texts[own], texts[other]
        entries = (
            map(name_of, self.parts.numbers),
            self._directions.T,
            self.numbers.T,
            self.taught.numbers.T,
        )
        for name, directions, *both in zip(*entries, strict=True):
            for parted in (directions < 0, directions > 0):
                if parted.any():
                    first, second = (f"{name} about {number(x[parted].mean(), 3)}" for x in both)
                    yield parted, np.ones_like(parted), first, second


def share_of_gain(base: Ratio, part: Ratio, whole: Ratio) -> tuple[float, float, float] | None:
    """Return (part - base) / (whole - base) on paired episodes, and Fieller's 95% interval.

    That interval has ends only if the whole is clearly above the base. If not, there is no share.
    """
    count = min(len(each.amounts) for each in (base, part, whole))
    each = [Ratio(own.amounts[:count], own.weights[:count]) for own in (base, part, whole)]
    if count < 2 or any(own.value is None for own in each):
        return None
    values, influences = np.array([x.value for x in each]), np.array([x.influence for x in each])
    (kept, gain), student = values[1:] - values[0], half_width(1.0, count) or 0
    (aa, ab), (_, bb) = np.cov(influences[1:] - influences[0]) * student**2 / count
    if gain <= math.sqrt(bb):
        return None
    middle, scale = kept * gain - ab, gain**2 - bb
    margin = math.sqrt(max(middle**2 - scale * (kept**2 - aa), 0))
    return float(kept / gain), float((middle - margin) / scale), float((middle + margin) / scale)
