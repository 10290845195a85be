"""Ranges, their form on the command line, and the proposals that come of them."""

import itertools
import math

import numpy as np
import optuna
import pytest

from jaxgae import ConfigError
from jaxgae.api.search import Search, parse_ranges, plot_search, read_ranges


def searched(ranges, score, trials, seed=0, **options):
    search, tried = Search(read_ranges(ranges), trials, seed, **options), []
    for settings in iter(search.ask, None):
        tried.append(settings)
        search.tell(settings, score(**settings))
    return tried


def test_a_small_space_is_tried_once_over_with_both_ends():
    ranges = {"n": (np.int64(1), 3), "kind": ["a", None, "a"], "x": (0.5, 0.5)}
    tried = searched(ranges, lambda **_: 0, 100, first={"n": 2, "kind": None, "x": 0.5})
    assert tried[0] == {"n": 2, "kind": None, "x": 0.5}
    assert len(tried) == 6
    assert {tuple(x.values()) for x in tried} == {*itertools.product([1, 2, 3], ["a", None], [0.5])}


def test_nothing_is_tried_twice_where_little_is_left():
    tried = searched({"n": (1, 16, "log")}, lambda n: -abs(n - 2), 15, first={"n": 99})
    assert len({x["n"] for x in tried} & {*range(1, 17)}) == len(tried) == 15


def test_a_search_is_quiet_repeats_itself_and_closes_in(capfd, recwarn):
    def score(rate, kind):
        return None if kind == "bad" else -abs(math.log10(rate) + 3)

    ranges, level = {"rate": (1e-6, 1, "log"), "kind": ["bad", "good"]}, optuna.logging.INFO
    tried = searched(ranges, score, 30)
    assert tried[:12] == searched(ranges, score, 12) != searched(ranges, score, 12, seed=1)
    # Drawn blindly, the median would be 1.5 decades off.
    assert np.median([abs(math.log10(x["rate"]) + 3) for x in tried[15:]]) < 1
    assert (*capfd.readouterr(), *recwarn, optuna.logging.get_verbosity()) == ("", "", level)


@pytest.mark.parametrize("fault", [{"shortfall": 1.0}, {"stopped_at": 0}])
def test_a_high_score_with_a_fault_does_not_attract(fault):
    search = Search(read_ranges({"x": (0, 1.0)}), 40, 0)
    for x in np.linspace(0, 1, 30):
        search.tell({"x": x}, x, **fault if x > 0.3 else {})
    assert search.ask()["x"] < 0.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((3, 1), "lower end first"),
        ((0, 1, "log"), "above 0"),
        ((0, math.inf), "finite"),
        ((0, math.nan), "finite"),
        ((1, 2, 3), "square brackets"),
        (("relu", "tanh"), "square brackets"),
        ((False, True), "square brackets"),
        ([0.1, 1, "log"], "write a range as"),
        (0.5, "must be"),
        ([], "no choices"),
        (range(10**9), "limit"),
    ],
)
def test_a_bad_range_is_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        read_ranges({"x": given})


def test_the_command_line():
    texts = "n=-1:8", "x=0:2.", "r=1e-4:1e-2:log", "k=relu,tanh", "h=[8],[8,8]", "env.id=a:b", "y=2"
    ranges, fixed = parse_ranges(texts)
    assert repr(ranges) == repr(
        {
            "n": (-1, 8),
            "x": (0, 2.0),
            "r": (1e-4, 1e-2, "log"),
            "k": ["relu", "tanh"],
            "h": [[8], [8, 8]],
        }
    )
    assert fixed == ["env.id=a:b", "y=2"]


@pytest.mark.parametrize("text", ["1..8", "1-8", "1:", "1:8:2", "0,5:1,5", "1,2,"])
def test_a_slip_on_the_command_line_is_refused(text):
    with pytest.raises(ConfigError, match=f"x={text}"):
        parse_ranges([f"x={text}"])


def test_the_picture_keeps_names_as_text_and_is_not_flattened(tmp_path):
    means = [10, 9, 9, 8, 8, 8, -1000, None]
    table = [{"trial": i, "settings": {"_$\\x$": "$\\y$"}, "mean": x} for i, x in enumerate(means)]
    figure = plot_search(table, read_ranges({"_$\\x$": ["$\\y$", 2]}), "return")
    figure.savefig(tmp_path / "search.png", dpi=20)
    assert [axes.get_xlabel() for axes in figure.axes] == ["trial", "_$\\x$"]
    assert figure.axes[0].get_ylim()[0] > 0
    assert sum(len(line.get_xdata()) for line in figure.axes[1].lines) == len(table)
