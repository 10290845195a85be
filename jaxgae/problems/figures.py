"""Naming the figures that a problem reports for each kind of job."""

from jaxgae.core.types import Info, Numbers


def numbered(name: str, amounts: Numbers) -> Info:
    """Return the entries of `amounts` as `name_1`, `name_2` and so on."""
    return {f"{name}_{index + 1}": amounts[index] for index in range(len(amounts))}
