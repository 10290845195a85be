"""Reading job-shop instances in the formats of the OR-Library and of Taillard."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from jaxgae.core.errors import nearest

# A list for each job.
Table = list[list[int]]

_WORD = re.compile(r"""[^\s,;"']+""")
# A spreadsheet's #N/A or #REF! is a bad cell.
_COMMENT = re.compile(r"#(?!N/A\b|[A-Z/0]+[!?]).*")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_NAMED = re.compile(r"instance\s+(\S+)", re.I)
_SECTIONS = ("times", "machines")
_FLEXIBLE = "a flexible job shop, whose operations have a choice of machines. JobShop has one each"


class _Row(NamedTuple):
    line: int
    numbers: list[int]
    separators: set[str]


@dataclasses.dataclass
class _Block:
    """One instance: the line of its size, then its rows."""

    line: int
    jobs: int
    machines: int
    name: str | None
    skipped: str = ""
    rows: list[_Row] = dataclasses.field(default_factory=list)
    sections: list[str] = dataclasses.field(default_factory=list)

    def takes(self, words: list[str]) -> bool:
        """The OR-Library has a row of pairs for each job. Taillard has two tables of such rows."""
        if len(self.rows) == self.jobs and not self.sections:
            return len(words) == len(self.rows[0].numbers) == self.machines
        return len(self.rows) < 2 * self.jobs


def read_instance(path: str | os.PathLike[str], instance: str | int | None) -> tuple[Table, Table]:
    """Return each job's machines and times. `instance` is a name, or a number from 1."""
    try:
        content = Path(path).expanduser().read_bytes()
        # Only digits matter, so a title may be in any encoding.
        text = content.decode(json.detect_encoding(content), errors="replace")
        return _tables(_chosen(_blocks(text), instance))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _blocks(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    name, skipped = None, ""
    for line, content in enumerate(text.splitlines(), 1):
        words = _WORD.findall(content := _COMMENT.sub("", content))
        others = [word for word in words if not _NUMBER.fullmatch(word)]
        while not others and list(map(float, words[-2:])) == [-1, -1]:
            del words[-2:]
        if not words:
            continue
        block = blocks[-1] if blocks and blocks[-1].takes(words) else None
        if block and not others:
            # A spreadsheet writes tabs alone, and then two of them are an empty cell.
            spaced = re.sub(r"[ \t]+", " ", content) if " " in content.strip() else content
            gaps = _WORD.split(spaced)[1 : len(words)]
            block.rows.append(_Row(line, _whole(words, line), set(gaps)))
        # Taillard follows the size with two seeds and two bounds.
        elif not others and len(words) in (2, 6) and min(size := _whole(words, line)[:2]) > 0:
            blocks.append(_Block(line, size[0], size[1], name))
            name, skipped = None, ""
        elif not others:
            raise ValueError(_no_size(line, words, blocks) + skipped)
        elif block and (section := words[0].lower().rstrip(":")) in _SECTIONS:
            block.sections.append(section)
        elif block and (len(block.rows) % block.jobs or _is_data(words, others)):
            raise ValueError(f"line {line} has {others[0]!r} where a number is due")
        elif named := _NAMED.fullmatch(" ".join(words)):
            name = named[1]
        elif any(map(_NUMBER.fullmatch, words[:2])):
            skipped = f" (line {line} counts as a title, since it has {others[0]!r})"
            if block:
                block.skipped = skipped
    return blocks


def _is_data(words: list[str], others: list[str]) -> bool:
    """Tell a row with a bad cell from a heading, such as "machine 1, time 1"."""
    return words[0] != others[0] or 2 * len(others) < len(words)


def _whole(words: list[str], line: int) -> list[int]:
    if bad := [word for word in words if float(word) < 0 or float(word) % 1]:
        raise ValueError(f"line {line} has {bad[0]}, but needs whole numbers of at least 0")
    # A program that writes three decimals gives them to every time.
    dotted = [word for word in words if "." in word]
    if (bad := list(filter(_THOUSANDS.fullmatch, words))) and 2 * len(dotted) < len(words):
        small, large = bad[0].removesuffix(".000"), bad[0].replace(".", "")
        raise ValueError(f"line {line} has {bad[0]}, which is unclear: write {small} or {large}")
    return [int(float(word)) for word in words]


def _no_size(line: int, words: list[str], blocks: list[_Block]) -> str:
    if blocks:
        last = blocks[-1]
        return f"line {line} is one too many for the {last.jobs} jobs of line {last.line}"
    third = f". A third number marks {_FLEXIBLE}" * (len(words) == 3)
    return f"line {line} should give the number of jobs and the number of machines{third}"


def _chosen(blocks: list[_Block], instance: str | int | None) -> _Block:
    if not blocks:
        raise ValueError(
            "no line gives the number of jobs and the number of machines as plain text"
        )
    if len(blocks) > 1 and not blocks[-1].rows:
        raise ValueError(_no_size(blocks[-1].line, [], blocks[:-1]))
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


def _tables(block: _Block) -> tuple[Table, Table]:
    jobs, count, rows = block.jobs, block.machines, block.rows
    in_pairs = not block.sections and len(rows) <= jobs
    if len(rows) != (jobs if in_pairs else 2 * jobs):
        raise ValueError(f"it ends before the {jobs} jobs of line {block.line}{block.skipped}")
    table = [row.numbers for row in rows]
    if in_pairs:
        _check_pairs(block)
        machines, times = [row[::2] for row in table], [row[1::2] for row in table]
    else:
        for line, numbers, _ in rows:
            if len(numbers) != count:
                raise ValueError(f"line {line} has {len(numbers)} numbers instead of {count}")
        at = 0 if block.sections[:1] == ["machines"] else jobs
        machines, times, rows = table[at:][:jobs], table[jobs - at :][:jobs], rows[at:]
    first = int(min(map(min, machines)) > 0 and max(map(max, machines)) >= count)
    for row, visited in zip(rows, machines, strict=False):
        if max(visited) >= first + count:
            raise ValueError(
                f"line {row.line} has machine {max(visited)}, but the {count} machines must be "
                "numbered from 0 or from 1, and come "
                + ("first in each pair" if in_pairs else "after the times")
            )
    return [[machine - first for machine in visited] for visited in machines], times


def _check_pairs(block: _Block) -> None:
    count, table = block.machines, [row.numbers for row in block.rows]
    choices = [_most_choices(numbers, count) for numbers in table]
    are_pairs = all(len(numbers) % 2 == 0 and max(numbers[::2]) <= count for numbers in table)
    if all(choices) and (max(choices) > 1 or not are_pairs):
        raise ValueError(f"it is in the format of {_FLEXIBLE}")
    # Where jobs may have any length, nothing else shows an empty cell, or 1,500 read as 1 and 500.
    any_length = any(len(numbers) != 2 * count for numbers in table)
    for line, numbers, separators in block.rows:
        if any_length and len(separators) > 1:
            raise ValueError(
                f"line {line} separates numbers by {' and by '.join(map(repr, sorted(separators)))}"
                ": fill any empty cell, and write whole numbers as 1500"
            )
        if len(numbers) % 2:
            raise ValueError(
                f"line {line} has {len(numbers)} numbers, but needs pairs of a machine and a time"
            )


def _most_choices(numbers: list[int], machines: int) -> int:
    """Read a flexible job: its operations, then for each a count of pairs and those. 0 if not."""
    at, counts = 1, list[int]()
    while at < len(numbers) and 0 < (count := numbers[at]) <= machines:
        if max(numbers[at + 1 : at + 2 * count : 2], default=0) > machines:
            return 0
        at, counts = at + 1 + 2 * count, [*counts, count]
    return max(counts, default=0) if (at, len(counts)) == (len(numbers), numbers[0]) else 0
