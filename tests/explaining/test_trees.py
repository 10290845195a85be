"""Fitting, playing and printing a tree, on examples that need no environment."""

import io
import pickle

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from jaxgae.core import spaces
from jaxgae.core.names import Columns
from jaxgae.evaluation.fidelity import Audit, share_of_gain
from jaxgae.evaluation.scores import Ratio
from jaxgae.learners.distillation import Examples, fit
from jaxgae.policies.tree import Leaf, Parts, Split, Tree, inputs_of, leaves_of
from jaxgae.reports import trees

PLANE = Box(-np.inf, np.inf, (2,))
POINTS = np.random.default_rng(0).random((4000, 2), np.float32)
X, Y = POINTS.T


def parts_of(space, *names):
    return Parts(Columns(space, {"": names} if names else {}, "action"))


def tree_of(root, parts, names=("x", "y"), space=PLANE):
    return Tree(root, Columns(space, {"": names}, "observation"), parts)


def examples_of(chosen, inputs=POINTS, allowed=None, stakes=1):
    costs = np.float32((np.arange(3) != chosen[:, None]) * np.reshape(stakes, (-1, 1)))
    allowed = np.ones(costs.shape, bool) if allowed is None else allowed
    return Examples(inputs, allowed, costs, chosen[:, None], np.zeros((len(chosen), 0)))


def fitted(examples, leaves, **options):
    parts = parts_of(Discrete(3), "a", "b", "c")
    return tree_of(fit(examples, parts, leaves, **options), parts)


@pytest.mark.parametrize(
    ("unit", "first", "second"),
    [(1, "0.35", "0.8"), (3.6e6, "1,260,000", "2,880,000"), (1e-9, "3.5e-10", "8e-10")],
)
def test_a_rule_is_found_again_in_any_unit(unit, first, second):
    """Thresholds are the roundest of some 250, so they match to within a hundredth."""
    chosen = np.select([X <= 0.35, Y > 0.8], [0, 2], 1)
    tree = fitted(examples_of(chosen, np.float32(POINTS * unit)), 3)
    found = [line.split()[-1][:-1] for line in str(tree).splitlines() if "if " in line]
    for text, wanted in zip(found, (first, second), strict=True):
        value, wanted = (float(each.replace(",", "")) for each in (text, wanted))
        assert value == pytest.approx(wanted, abs=0.01 * unit)
        assert value == float(f"{value:.4g}")


def test_no_split_rests_on_rounding():
    twins = np.float32(3 / 7) + np.spacing(np.float32(3 / 7)) * (POINTS > 0.5)
    assert fitted(examples_of((X > 0.5).astype(int), twins), 2).leaves == 1


def test_the_printed_tree_is_the_rule():
    chosen = np.digitize(X + Y**2, [0.5, 1])
    tree = fitted(examples_of(chosen), 12)
    assert tree.leaves == 12
    lines = (
        line if path is None else line[:-1] + f"found = {line[-1]}" for line, path in tree.lines()
    )
    code = compile("\n".join(lines), "tree", "exec")
    for x, y in [*POINTS[:200].tolist(), *np.ndindex(2, 2)]:
        exec(code, names := {"x": x, "y": y, "a": 0, "b": 1, "c": 2})
        assert names["found"] == tree([x, y])
    assert np.mean([tree(point) for point in POINTS] == chosen) > 0.9


def test_a_priority_under_masks_is_one_leaf():
    allowed = np.column_stack([X > 0.3, np.ones_like(X), Y > 0.5]) > 0
    chosen = np.select([allowed[:, 2], allowed[:, 0]], [2, 0], 1)
    assert str(fitted(examples_of(chosen, allowed=allowed), 12)) == "c, or else a, or else b"


def test_splits_that_change_no_choice_are_merged():
    """Impurity gains from the split at x = 2, although both of its sides choose alike."""
    grid = np.float32([*np.ndindex(6, 4)] * 10)
    is_noise = (np.arange(len(grid)) < 4 * 24) & (grid[:, 0] > 2)
    chosen = np.where(is_noise, 2, grid[:, 1] > 1)
    tree = fitted(examples_of(chosen, grid), 12)
    assert str(tree) == "if y <= 1:\n    a\nelse:\n    b"


def test_a_rare_mistake_counts_if_it_is_dear():
    chosen = np.select([X > 0.97, Y > 0.8], [2, 1], 0)
    dear = examples_of(chosen, stakes=np.where(chosen == 2, 50, 1))
    assert fitted(examples_of(chosen), 2)([0.99, 0.5]) == 0
    assert fitted(dear, 2)([0.99, 0.5]) == 2


def test_numbers_are_rounded_means_inside_their_box():
    parts = parts_of(Dict(count=Box(0, 9, (1,), int), force=Box(-1 / 3, 1, (1,))))
    numbers = np.column_stack([np.where(X > 0.5, 2 + (Y > 0.1), 7), np.where(X > 0.5, Y, -1 / 3)])
    none = np.zeros((len(X), 0), int)
    tree = tree_of(fit(Examples(POINTS, none > 0, none * 1.0, none, numbers), parts, 2), parts)
    low, high = tree([0.1, 0]), tree([0.9, 0])
    assert (low["count"], high["count"]) == ([7], [3])
    assert high["force"] == pytest.approx(Y[X > 0.5].mean(), abs=0.005)
    assert parts.space.contains(low)
    constant = Examples(POINTS, none > 0, none * 1.0, none, 0 * numbers + [0, 0.001234])
    assert str(tree_of(fit(constant, parts, 2), parts)) == "count = 0; force = 0.001234"


def test_one_decision_and_a_batch_agree_in_every_kind_of_space():
    seen = Dict(level=Discrete(3, start=-1), place=Box(0, 1, (2,)))
    taken = Dict(
        flags=MultiBinary(2),
        force=Box(-1, 1, (1,)),
        pair=spaces.Joint([2, 3], start=[1, 0]),
        speed=MultiDiscrete([3], start=[-1]),
    )
    left, right = Leaf(((1,), (0,), (5, 2), (2,)), (0.5,)), Leaf(((0, 1), (1,), (3,), (1,)), (-1,))
    root = Split(0, -1, left, Split(2, float(np.float32(0.7)), right, left))
    tree = Tree(root, Columns(seen, {}, "observation"), parts := parts_of(taken))
    tree = pickle.loads(pickle.dumps(tree))
    rng = np.random.default_rng(0)
    batch = {"level": rng.integers(-1, 2, 50), "place": rng.choice([0.1, 0.7, 0.9], (50, 2))}
    masks = rng.random((50, 13)) < 0.5
    masks[:, [0, 3, 8, 10]] = True
    act = jax.jit(lambda arrays, *given: arrays.act(parts, *given))
    together = jax.device_get(act(tree.arrays(), inputs_of(seen, batch, (50,), np), masks))
    for row, mask in enumerate(masks):
        alone = tree({key: x[row] for key, x in batch.items()}, mask)
        assert taken.contains(alone)
        assert all(np.array_equal(alone[key], together[key][row]) for key in alone)
    assert np.take_along_axis(masks, parts.of(together, 50)[0] + [0, 2, 4, 10], 1).all()
    assert str(tree).splitlines()[:2] == [
        "if level == -1:",
        "    flags[0] = 1; flags[1] = 0; pair[0] = 2 and pair[1] = 2, or else pair[0] = 1 and "
        "pair[1] = 2; speed = 1; force = 0.5",
    ]


def test_the_rule_refuses_what_it_cannot_answer():
    tree = tree_of(
        Split(1, 0, Leaf(((2,),), ()), Leaf(((1,),), ())), parts_of(Discrete(3, start=5))
    )
    assert [tree([0, 0], mask) for mask in (None, [0, 1, 1], (0, 1, 0))] == [7, 7, 6]
    for given, message in [
        (([0, 0], [False] * 3), "allows nothing"),
        (([0, 0], [True] * 2), "each of 3 choices"),
        (([0, np.nan],), "y is not a number"),
        (([[0, 0], [1, 1]],), "one observation"),
    ]:
        with pytest.raises(ValueError, match=message):
            tree(*given)


def test_differences_say_how_often_and_where():
    grid = np.float32([*np.ndindex(10, 10)])
    taught = np.select([grid[:, 0] > 6, (grid[:, 0] < 2) & (grid[:, 1] > 4)], [1, 2], 0)
    parts, none = parts_of(Discrete(3), "a", "b", "c"), np.zeros((100, 0))
    allowed = (grid[:, :1] != 5) | (np.arange(3) == 0)  # Ten of the decisions leave no choice.
    audit = Audit(0 * taught[:, None], none, examples_of(taught, grid, allowed), parts)
    assert audit.agreement == pytest.approx(5 / 9)
    assert [[*row.values()] for row in audit.differences(tree_of(Leaf((), ()), parts))] == [
        [pytest.approx(3 / 9), "a", "b", "x > 6", 1],
        [pytest.approx(1 / 9), "a", "c", "x <= 1 and y > 4", 1],
    ]


def test_the_interval_of_the_share_is_calibrated():
    rng, covered, given = np.random.default_rng(0), 0, 0
    for _ in range(1000):
        luck, times = rng.normal(0, 5, 32), rng.uniform(0.5, 1.5, 32)
        each = [Ratio(times * gain + luck + rng.normal(size=32), times) for gain in (0, 1.4, 2, 0)]
        _, low, high = share_of_gain(*each[:3])
        covered += low < 0.7 < high
        given += share_of_gain(*each[:2], each[3]) is not None
    assert covered == pytest.approx(950, abs=21)  # Three standard errors.
    assert given == pytest.approx(25, abs=15)


def test_names_stay_text():
    parts = parts_of(Discrete(2), "$\\no$", "_go\nelse:")
    root = Split(0, 1, Leaf(((0,),), ()), Leaf(((1,),), ()))
    tree = tree_of(root, parts, ("[b]$\\oops$\x1b[2J", "y"))
    shares = {path: 0.5 for path, _ in leaves_of(root)}
    assert [line.isprintable() for line in trees.listing(tree, shares).split("\n")] == [True] * 4
    figure = trees.picture(tree, shares, "a title of $\\oops$")
    figure.savefig(io.BytesIO(), format="png")
    assert "$\\no$" in [text.get_text() for text in figure.axes[0].texts]


def test_the_verdict_names_a_missing_score_and_a_limit_that_the_tree_misses():
    rule, tree, policy = (
        {"name": x, "unscored": None, "unmet": []} for x in ("rule", "tree", "policy")
    )
    said = trees.verdict([rule, tree | {"unmet": ["late"]}, policy], 1.2, (1.1, 1.3))
    assert "keeps 120%" in said
    assert said.endswith("the tree is not shown to keep the limit on 'late'.")
    said = trees.verdict([rule, tree | {"unscored": "does not settle"}, policy], None, None)
    assert said.startswith("The tree does not settle, so there is no share")
