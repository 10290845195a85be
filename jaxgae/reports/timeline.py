"""One recorded episode along its time: what was chosen, what was seen and what it earned."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgae.core.errors import ConfigError, nearest
from jaxgae.core.names import Column
from jaxgae.core.numbers import number
from jaxgae.core.spec import Spec
from jaxgae.evaluation.decisions import headers_of
from jaxgae.evaluation.recorder import Table
from jaxgae.reports.plots import AS_TEXT, new_figure, readable, shown_in_notebooks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Beyond these, a picture shows less and not more.
_USUAL_DECISIONS, _MOST_LINES, _MOST_LABELS, _MOST_ACTIONS, _FRAMES = 200, 8, 24, 6, 8
_PANEL_INCHES, _LANE_INCHES = 0.95, 0.2

# Its title, its height in inches, and what draws it.
Panel = tuple[str, float, Callable[["Axes"], None]]


def has_arrays(column: np.ndarray) -> bool:
    is_mixed = column.dtype.kind == "O" and np.ndarray in set(map(type, column))
    return column.ndim > 1 or is_mixed


def draw(
    table: Table,
    spec: Spec,
    episode: int,
    start: float | None,
    stop: float | None,
    columns: Sequence[str] | None,
) -> "Figure":
    """The arguments after `spec` are those of `Recording.plot`."""
    whole = np.flatnonzero(table["episode"] == episode)
    if not whole.size:
        raise ConfigError(f"the episodes are 0 to {table['episode'].max()}, and not {episode!r}")
    times = table["time"][whole]
    is_shown = (times >= (-np.inf if start is None else start)) & (
        times <= (np.inf if stop is None else stop)
    )
    if not (shown := np.flatnonzero(is_shown)[: _USUAL_DECISIONS if stop is None else None]).size:
        raise ConfigError(
            f"no decision lies between start and stop: those of episode {episode} are from time "
            f"{number(times[0])} to {number(times[-1])}"
        )
    earlier = table["reward"][whole[: shown[0]]].sum()
    view = _View({name: x[whole[shown]] for name, x in table.items()}, spec, earlier)
    panels = view.action_panels() + (view.usual() if columns is None else view.chosen(columns))
    heights = [height for _, height, _ in panels]
    figure = new_figure(11, 0.8 + sum(heights) + 0.25 * len(panels), "constrained")
    every = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, _, fill) in zip(every, panels, strict=True):
        fill(axes)
        axes.set_title(title, loc="left", fontsize="medium", pad=3, **AS_TEXT)
        axes.spines[["top", "right"]].set_visible(False)
    is_cut = view.is_timed and shown[-1] + 1 < len(whole) and times[shown[-1]] > times[shown[0]]
    every[-1].set_xlim(view.starts[0], times[shown[-1] + 1] if is_cut else view.ends.max())
    every[-1].set_xlabel("time" if view.is_timed else "decisions, none of which took any time")
    readable(every[-1].xaxis)
    part = f"decisions {shown[0] + 1:,} to {shown[-1] + 1:,} of {len(whole):,}"
    figure.suptitle(f"episode {episode}: {part}")
    return shown_in_notebooks(figure)


class _View:
    """The rows that are drawn. Each holds from its decision until that member's next."""

    def __init__(self, rows: Table, spec: Spec, earned_before: float) -> None:
        self._rows, self._earned_before, each = rows, earned_before, headers_of(spec).values()
        self._actions: dict[str, list[Column]] = {}
        for name, column in (pair for own in each for pair in own.actions.items()):
            self._actions.setdefault(name, []).append(column)
        self._observations = {name: None for own in each for name in own.observations}
        self.is_timed = bool(rows["duration"].any() or np.ptp(rows["time"]))
        self.starts = rows["time"] if self.is_timed else np.arange(len(rows["time"]), dtype=float)
        self.ends = self.starts + (rows["duration"] if self.is_timed else 1)
        names = spec.roster.names if spec.roster else ()
        members = {name: np.flatnonzero(rows["member"] == name) for name in names}
        self._members = {name: own for name, own in members.items() if own.size}

    def action_panels(self) -> list[Panel]:
        if len(self._actions) > _MOST_ACTIONS:
            return [self._heat_map("actions", [x for x in self._actions if self._is_number(x)])]
        return [
            self._choices(name, columns) if columns[0].is_choice else self._line(name)
            for name, columns in self._actions.items()
        ]

    def usual(self) -> list[Panel]:
        rows, numbers = self._rows, list(filter(self._is_number, self._observations))
        panels = [self._frames(name) for name in self._observations if rows[name].ndim in (3, 4)]
        varied = [name for name in numbers if len(np.unique(rows[name].astype(float))) > 1]
        if len(varied) > _MOST_LINES:
            panels.append(
                self._heat_map("observations, each from its least (light) to its most", varied)
            )
        else:
            panels += map(self._line, varied)
        panels.append(("reward so far", _PANEL_INCHES, self._earnings))
        return panels + [self._line(name) for name in ("value", "advantage") if name in rows]

    def chosen(self, names: Sequence[str]) -> list[Panel]:
        names = [names] if isinstance(names, str) else names
        for name in names:
            if name not in self._rows:
                raise ConfigError(f"there is no column {name!r}{nearest(str(name), self._rows)}")
            if not (self._is_number(name) or self._rows[name].ndim in (3, 4)):
                raise ConfigError(f"the column {name!r} does not hold numbers to draw")
        return [(self._line if self._is_number(x) else self._frames)(x) for x in names]

    def _is_number(self, name: str) -> bool:
        column = self._rows[name]
        return not has_arrays(column) and (column.dtype.kind != "O" or str not in map(type, column))

    def _choices(self, name: str, columns: list[Column]) -> Panel:
        """A lane for each choice, or in a team for each member, with a colour for each choice."""
        values = self._rows[name].tolist()
        used = {value: None for value in values if value == value}
        every = (x.labels.get(n, n) for x in columns for n in range(int(x.low), int(x.high) + 1))
        known = [*dict.fromkeys(every)] if all(x.is_choice for x in columns) else []
        if not used.keys() <= {*known} or (self._members and len(used) > _MOST_LABELS):
            return self._line(name) if self._is_number(name) else (name, 0.1, lambda axes: None)
        choices = known if len(known) <= _MOST_LINES else [x for x in known if x in used]
        places = {choice: place for place, choice in enumerate(choices)}
        taken = np.array([places.get(value, -1) for value in values])
        lanes = self._members or {str(x): np.flatnonzero(taken == i) for x, i in places.items()}

        def fill(axes: "Axes") -> None:
            from matplotlib import colormaps
            from matplotlib.patches import Patch

            palette = colormaps["tab10" if len(choices) <= 10 else "tab20"]
            colours = palette(np.arange(len(choices)) % palette.N)
            for place, own in enumerate(lanes.values()):
                own = own[taken[own] >= 0]
                spans: Any = np.column_stack([self.starts[own], (self.ends - self.starts)[own]])
                colour = colours[taken[own]]
                axes.broken_barh(spans, (place - 0.4, 0.8), color=colour, alpha=0.55, linewidth=0)
                # A decision that takes no time has no bar.
                axes.vlines(spans[:, 0], place - 0.4, place + 0.4, colour, linewidth=0.8)
            _label_rows(axes, [*lanes])
            if self._members:
                _legend(axes, [Patch(color=x, alpha=0.7) for x in colours], [*map(str, choices)])

        return name, max(_LANE_INCHES * min(len(lanes), _MOST_LABELS), 0.5), fill

    def _line(self, name: str) -> Panel:
        def fill(axes: "Axes") -> None:
            values, lines = self._rows[name].astype(float), []
            for own in self._members.values() or [np.arange(len(values))]:
                if name == "advantage" or np.isnan(values[own]).any():
                    lines += axes.plot(self.starts[own], values[own], ".", markersize=4)
                else:
                    times = np.append(self.starts[own], self.ends[own[-1]])
                    lines += axes.step(times, values[[*own, own[-1]]], where="post", linewidth=1)
            if 1 < len(lines) <= _MOST_LINES:
                _legend(axes, lines, [*self._members])
            _label_values(axes, values)

        # The table calls an action of one entry just that.
        own = {x.name for x in self._actions.get(name, ()) if name == "action"} - {name}
        return ": ".join([name, *sorted(own)]), _PANEL_INCHES, fill

    def _earnings(self, axes: "Axes") -> None:
        earned = self._earned_before + self._rows["reward"].cumsum()
        times = np.append(self.starts, self.ends.max())
        axes.step(times, np.append(earned, earned[-1]), where="post", color="black", linewidth=1)
        _label_values(axes, earned)

    def _heat_map(self, title: str, names: Sequence[str]) -> Panel:
        def fill(axes: "Axes") -> None:
            values = np.ma.masked_invalid([self._rows[name].astype(float) for name in names])
            values -= values.min(1, keepdims=True)
            values /= np.ma.maximum(values.max(1, keepdims=True), np.finfo(float).tiny)
            edges = np.append(self.starts, self.ends.max()), np.arange(len(names) + 1) - 0.5
            axes.pcolormesh(*edges, values, cmap="Blues", vmin=-0.1, vmax=1, rasterized=True)
            _label_rows(axes, names)

        return title, _LANE_INCHES * min(len(names), _MOST_LABELS), fill

    def _frames(self, name: str) -> Panel:
        def fill(axes: "Axes") -> None:
            first, last = self.starts[0], self.ends.max()
            for share in np.arange(_FRAMES) / _FRAMES:
                index = np.searchsorted(self.starts, first + share * (last - first), "right") - 1
                inset = axes.inset_axes((share, 0, 0.95 / _FRAMES, 1), anchor="W")
                inset.imshow(_picture(self._rows[name][index]), cmap="gray")
                inset.set_axis_off()
            axes.set_yticks([])

        return name, 1.2, fill


def _picture(frame: np.ndarray) -> np.ndarray:
    """Three channels of bytes are colours. Any others are averaged."""
    if frame.ndim == 2:
        return frame
    frame = np.moveaxis(frame, 0, -1) if frame.shape[0] < min(frame.shape[1:]) else frame
    return frame if frame.shape[-1] == 3 and frame.dtype == np.uint8 else frame.mean(-1)


def _label_rows(axes: "Axes", names: Sequence[str]) -> None:
    step = max(-(-len(names) // _MOST_LABELS), 1)
    axes.set_yticks(range(0, len(names), step), names[::step], fontsize="small", **AS_TEXT)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)


def _label_values(axes: "Axes", values: np.ndarray) -> None:
    readable(axes.yaxis, 3)
    if not np.nansum(values % 1):
        axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(alpha=0.3)


def _legend(axes: "Axes", handles: list[Any], names: Sequence[str]) -> None:
    place: dict[str, Any] = {
        "loc": "center left",
        "bbox_to_anchor": (1, 0.5),
        "ncols": -(-len(names) // 4) or 1,
    }
    # Set afterwards, a label may start with _.
    legend = axes.legend(handles, ["name"] * len(names), frameon=False, fontsize="small", **place)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **AS_TEXT)
