"""Reading job-shop instances in the formats of the OR-Library and of Taillard."""

import dataclasses
import os
import re
from pathlib import Path

import numpy as np

from jaxgae.core.errors import nearest

Row = tuple[int, list[int]]

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_NAMED = re.compile(r"instance\s+(\S+)", re.I)
_SECTIONS = ("times", "machines")


@dataclasses.dataclass
class _Block:
    """One instance: the line of its size, then its rows, each with its line's number."""

    line: int
    jobs: int
    machines: int
    name: str | None
    rows: list[Row] = dataclasses.field(default_factory=list)
    sections: list[str] = dataclasses.field(default_factory=list)

    @property
    def missing(self) -> int:
        return 2 * self.jobs * self.machines - sum(len(numbers) for _, numbers in self.rows)


def read_instance(
    path: str | os.PathLike[str], instance: str | int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return machines and times [jobs, operations]. `instance` is a name, or a number from 1."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it in that encoding") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        return _arrays(_chosen(_blocks(text), instance))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _blocks(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    name, skipped = None, ""
    for line, content in enumerate(text.splitlines(), 1):
        words = re.findall(r"""[^\s,;"']+""", content.partition("#")[0])
        if not words:
            continue
        within = bool(blocks) and blocks[-1].missing > 0
        if all(map(_NUMBER.fullmatch, words)):
            numbers = _whole(words, line)
            if within:
                blocks[-1].rows.append((line, numbers))
            # Taillard follows the size with two seeds and two bounds.
            elif len(numbers) in (2, 6) and min(numbers[:2]) > 0:
                blocks.append(_Block(line, numbers[0], numbers[1], name))
                name, skipped = None, ""
            else:
                raise ValueError(_no_size(line, blocks) + skipped)
        elif within and (section := words[0].lower().rstrip(":")) in _SECTIONS:
            blocks[-1].sections.append(section)
        elif within and (blocks[-1].rows or _NUMBER.fullmatch(words[0])):
            word = next(word for word in words if not _NUMBER.fullmatch(word))
            raise ValueError(f"line {line} has {word!r} where a number is due")
        elif named := _NAMED.fullmatch(" ".join(words)):
            name = named[1]
        elif any(map(_NUMBER.fullmatch, words[:2])):
            word = next(word for word in words if not _NUMBER.fullmatch(word))
            skipped = f" (line {line} counts as a title, since it has {word!r})"
    return blocks


def _whole(words: list[str], line: int) -> list[int]:
    if bad := [word for word in words if float(word) < 0 or float(word) % 1]:
        raise ValueError(f"line {line} has {bad[0]}, but needs whole numbers of at least 0")
    # A program that writes three decimals gives them to every time.
    dotted = [word for word in words if "." in word]
    if (bad := list(filter(_THOUSANDS.fullmatch, words))) and 2 * len(dotted) < len(words):
        small, large = bad[0].removesuffix(".000"), bad[0].replace(".", "")
        raise ValueError(f"line {line} has {bad[0]}, which is unclear: write {small} or {large}")
    return [int(float(word)) for word in words]


def _no_size(line: int, blocks: list[_Block]) -> str:
    if not blocks:
        return f"line {line} should give the number of jobs and the number of machines"
    return f"line {line} is one too many for the {blocks[-1].jobs} jobs of line {blocks[-1].line}"


def _chosen(blocks: list[_Block], instance: str | int | None) -> _Block:
    if not blocks:
        raise ValueError("no line gives the number of jobs and the number of machines")
    names = [block.name for block in blocks if block.name]
    if instance is None and len(blocks) == 1:
        return blocks[0]
    for number, block in enumerate(blocks, 1):
        if str(instance).lower() in (str(number), (block.name or "").lower()):
            return block
    if len(blocks) == 1:
        raise ValueError(f"it has one instance, which is not {instance!r}: leave instance out")
    choices = ", ".join(names) if len(names) == len(blocks) else f"1 to {len(blocks)}"
    raise ValueError(f"set instance to one of {choices}{nearest(str(instance or ''), names)}")


def _arrays(block: _Block) -> tuple[np.ndarray, np.ndarray]:
    jobs, count = block.jobs, block.machines
    # The OR-Library has a row of pairs for each job. Taillard has all times, then all machines.
    in_pairs = not block.sections and bool(block.rows) and len(block.rows[0][1]) != count
    width = 2 * count if in_pairs else count
    for line, numbers in block.rows:
        if len(numbers) != width:
            raise ValueError(f"line {line} has {len(numbers)} numbers instead of {width}")
    if block.missing:
        raise ValueError(f"it ends before the {jobs} jobs that line {block.line} announces")
    table = np.array([numbers for _, numbers in block.rows])
    if in_pairs:
        machines, times = table[:, ::2], table[:, 1::2]
    elif block.sections[:1] == ["machines"]:
        machines, times = table[:jobs], table[jobs:]
    else:
        times, machines = table[:jobs], table[jobs:]
    machines = machines - (machines.min() > 0)
    if machines.max() >= count:
        raise ValueError(
            f"its {count} machines must be numbered from 0 or from 1, and come "
            + ("first in each pair" if in_pairs else "after the times")
        )
    return machines, times
