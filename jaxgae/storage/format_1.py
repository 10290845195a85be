"""The reader of format 1, which turns its description and arrays into those of format 2.

Format 1 had one policy head for the whole action: the logits of all discrete entries, each padded
to the widest, and then all means. Its Adam kept one vector over `log_std` and the sorted layers.
Each Box of the observation had statistics of its own.
"""

import collections
from collections.abc import Sequence
from urllib.parse import quote

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import masks, spaces
from jaxgae.storage.store import Arrays, Description

# The first that starts a name applies. Hyperparameters are left out: the config gives them.
_PREFIXES = {
    "state.weights.params.network": "params",
    "state.weights.params.log_std": "params.log_std",
    "state.weights.statistics": "statistics",
    "value_units": "value_units",
    "state.optimizer.1": "optimizer",
    "state.rewards.rate.reward": "shared.recent_reward",
    "state.rewards.rate.duration": "shared.recent_duration",
    "state.rewards.returns.mean_square": "shared.mean_square",
    "state.rewards.returns.batches": "shared.batches",
    "state.rewards.returns.running": "per_environment.running_return",
    "state.episodes": "episodes",
    "state.rollout.env": "env",
    "state.rollout.context": "context",
    "state.iteration": "iteration",
    "state.key": "key",
}


def joined(parts: Sequence[str]) -> str:
    """Format 1 did not escape the dots inside a key."""
    return quote(".".join(parts), safe="")


def upgraded(description: Description, stored: Arrays) -> tuple[Description, Arrays]:
    arrays = {}
    for name, array in stored.items():
        if old := next((old for old in _PREFIXES if f"{name}.".startswith(f"{old}.")), None):
            arrays[_PREFIXES[old] + name.removeprefix(old)] = array
    leaves = [leaf for (leaf,) in spaces.leaves(spaces.from_json(description["action_space"]))]
    _reorder_moments(arrays, leaves)
    _split_heads(arrays, leaves)
    _split_previous_action(arrays, leaves)
    _join_statistics(arrays, spaces.from_json(description["observation_space"]))
    architecture = {
        **description["architecture"],
        "masked": "context.action_mask" in arrays,
        "conventions": {"padded_choices": True, "unit_free": False, "inside_bounds": False},
    }
    return {
        **description,
        "architecture": architecture,
        "own_model": False,
        "failures": description.get("failures") or [None] * description["num_seeds"],
    }, arrays


def _join_statistics(arrays: Arrays, space: Space) -> None:
    found = collections.defaultdict(list)
    for name, _ in spaces.named_leaves(space):
        for moment in ("mean", "variance", "batches"):
            if (own := joined(list(filter(None, ["statistics", name, moment])))) in arrays:
                found[moment].append(arrays.pop(own))
    for moment, parts in found.items():
        flat = np.hstack([part.reshape(len(part), -1) for part in parts])
        arrays[f"statistics.{moment}"] = parts[0] if moment == "batches" else flat


def _split_heads(arrays: Arrays, leaves: list[spaces.Leaf]) -> None:
    kernel, bias = arrays.pop("params.policy_head.kernel"), arrays.pop("params.policy_head.bias")
    log_std = arrays.pop("params.log_std", bias[:, :0])
    sizes = [masks.branch_sizes(leaf) for leaf in leaves]
    width = max((size for own in sizes for size in own), default=0)
    logits = width * sum(map(len, sizes))
    for index, (leaf, own) in enumerate(zip(leaves, _entries(leaves), strict=True)):
        suffix = f"_{index}" if len(leaves) > 1 else ""
        if isinstance(leaf, Box):
            columns = logits + own
            arrays[f"params.policy_deviation{suffix}.log_std"] = log_std[:, own]
        else:
            columns = np.hstack(
                [width * i + np.arange(n) for i, n in zip(own, sizes[index], strict=True)]
            )
        arrays[f"params.policy_head{suffix}.kernel"] = kernel[..., columns]
        arrays[f"params.policy_head{suffix}.bias"] = bias[..., columns]


def _split_previous_action(arrays: Arrays, leaves: list[spaces.Leaf]) -> None:
    prefix = "context.previous.action"
    choices, numbers = arrays.pop(f"{prefix}.choices", None), arrays.pop(f"{prefix}.numbers", None)
    for index, (leaf, own) in enumerate(zip(leaves, _entries(leaves), strict=True)):
        if (both := numbers if isinstance(leaf, Box) else choices) is not None:
            arrays[f"{prefix}.{index}"] = both[..., own]


def _reorder_moments(arrays: Arrays, leaves: list[spaces.Leaf]) -> None:
    """Move each of Adam's moments to where its parameter goes."""
    # Only the heads change, so any other layer moves as one block.
    blocks: dict[str, int] = collections.Counter()
    for name, array in arrays.items():
        if name.startswith("params."):
            is_head = name.startswith("params.policy_head.")
            blocks[name if is_head else ".".join(name.split(".")[:2])] += array[0].size
    places, end = {}, 0
    for name in sorted(blocks, key=lambda name: (name != "params.log_std", name.split("."))):
        start, end = end, end + blocks[name]
        shape = arrays[name].shape[1:] if name in arrays else (-1,)
        places[name] = np.arange(start, end).reshape(1, *shape)
    _split_heads(places, leaves)
    order = np.hstack([places[name].ravel() for name in sorted(places, key=lambda x: x.split("."))])
    for name in ("optimizer.0.mu", "optimizer.0.nu"):
        arrays[name] = arrays[name][:, order]


def _entries(leaves: list[spaces.Leaf]) -> list[np.ndarray]:
    """Number each leaf's entries among those of its kind, discrete or continuous."""
    counts, found = {True: 0, False: 0}, []
    for leaf in leaves:
        kind, size = isinstance(leaf, Box), int(np.prod(leaf.shape))
        found.append(counts[kind] + np.arange(size))
        counts[kind] += size
    return found
