"""The best base-stock rules for lost sales, scored exactly. Run it for Zipkin's twelve cases."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from experiments.common import print_table
from experiments.panel.lost_sales import MEAN_DEMAND, ORDER_SIZES, LostSales

PENALTIES, LEAD_TIMES = (4, 9, 19, 39), (2, 3, 4)
# A search stops where it gains less, as it does once a low cap leaves the level unreached.
LEAST_GAIN = 1e-6


class BaseStock(NamedTuple):
    """Order what brings the stock and the orders on their way up to `level`, but at most `cap`."""

    level: int
    cap: int = ORDER_SIZES - 1

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        return (self.level - observation.sum(-1)).clip(0, self.cap).astype(int)


def best_base_stock(env: LostSales, cap: int = ORDER_SIZES - 1) -> tuple[BaseStock, float]:
    """Return the rule with the best level for this cap, and its reward a period."""
    start = round(MEAN_DEMAND * (env.lead_time + 1) + env.penalty**0.5)
    level = _climb(lambda level: _rate(env, BaseStock(level, cap)), start)
    return BaseStock(level, cap), _rate(env, BaseStock(level, cap))


def best_capped_base_stock(env: LostSales) -> tuple[BaseStock, float]:
    """Return the rule with the best level and cap, and its reward a period."""
    cap = _climb(lambda cap: best_base_stock(env, cap)[1], round(MEAN_DEMAND) + 1)
    return best_base_stock(env, cap)


@functools.cache
def _rate(env: LostSales, rule: BaseStock) -> float:
    return env.rate_of(rule)


def _climb(rate: Callable[[int], float], best: int) -> int:
    """Return the whole number at the top of a function with one peak."""
    for step in (-1, 1):
        while rate(best + step) > rate(best) + LEAST_GAIN:
            best += step
    return best


def main(penalties: tuple[int, ...] = PENALTIES, lead_times: tuple[int, ...] = LEAD_TIMES) -> None:
    rows = []
    for case in itertools.product(penalties, lead_times):
        env = LostSales(*case, cap=None)
        (plain, rate), (capped, capped_rate) = best_base_stock(env), best_capped_base_stock(env)
        rows.append((*case, plain.level, f"{-rate:.4f}", *capped, f"{-capped_rate:.4f}"))
    print_table(("penalty", "lead time", "level", "cost", "capped level", "cap", "cost"), rows)


if __name__ == "__main__":
    main()
