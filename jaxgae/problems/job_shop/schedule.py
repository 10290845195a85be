"""A finished schedule: checking it from its numbers alone, and drawing it."""

import dataclasses
import itertools
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 300


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """Arrays [jobs, operations]: where each operation runs, for how long, and from when."""

    machines: np.ndarray
    times: np.ndarray
    starts: np.ndarray

    @property
    def makespan(self) -> int:
        return int((self.starts + self.times).max())

    def check(self) -> None:
        """Raise a ValueError that names the fault, unless the schedule is feasible."""
        booked: dict[int, list[tuple[int, int, int]]] = {}
        for job, rows in enumerate(zip(self.machines, self.starts, self.times, strict=True)):
            free = 0
            for index, (machine, start, time) in enumerate(zip(*rows, strict=True)):
                if not start >= free:
                    raise ValueError(
                        f"operation {index} of job {job} starts at {start}, before {free}"
                    )
                free = start + time
                booked.setdefault(machine, []).append((start, free, job))
        for machine, spans in booked.items():
            for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
                if start < end:
                    raise ValueError(
                        f"machine {machine} has jobs {first} and {second} at once, at time {start}"
                    )

    def plot(self) -> "Figure":
        """Return a Gantt chart, with a row for each machine and a colour for each job."""
        from matplotlib import colormaps
        from matplotlib.figure import Figure

        count, placed = int(self.machines.max()) + 1, self.starts >= 0
        figure = Figure(figsize=(9, 1.2 + 0.3 * count), dpi=80, layout="constrained")
        axes, jobs = figure.subplots(), np.nonzero(placed)[0]
        rows, starts, times = self.machines[placed], self.starts[placed], self.times[placed]
        colours = colormaps["tab20"](jobs % 20)
        bars = axes.barh(rows, times, left=starts, color=colours, edgecolor="white")
        if self.starts.size <= _MOST_LABELS:
            axes.bar_label(bars, jobs, label_type="center", fontsize=7)
        axes.set(xlabel="time", ylabel="machine", yticks=range(count), ylim=(count - 0.5, -0.5))
        if placed.all():
            axes.set_title(f"makespan {self.makespan}")
        return figure
