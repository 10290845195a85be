"""Warnings about time settings that do not suit an environment's unit of time."""

import math

from jaxgae.learners.settings import Hyperparameters, Settings


def settings_warnings(settings: Settings, hyper: Hyperparameters, duration: float) -> list[str]:
    if not settings.use_durations:
        return []
    trace_rate = hyper.trace_rate if settings.lam_per == "time" else None
    return time_unit_warnings(float(duration), hyper.discount_rate, trace_rate)


def time_unit_warnings(
    duration: float, discount_rate: float, trace_rate: float | None
) -> list[str]:
    """Explain settings that the mean duration makes degenerate.

    `trace_rate` is None unless lambda is per time. An infinite rate is a deliberate 0.
    """
    if duration == 0:
        return [
            "no decision has taken any time, so nothing is discounted. Check the environment's "
            "durations, or set time.use_durations = false"
        ]
    warnings = []
    typical = f"the mean decision lasts {duration:.3g} units of time"
    remedy = f"Leave the discount out, or try time.half_life = {200 * duration:.3g} (200 decisions)"
    per_decision = discount_rate * duration
    if 1 < per_decision < math.inf:
        warnings.append(
            f"{typical}, so gamma ** dt is {math.exp(-per_decision):.2g} and the agent hardly "
            f"sees past one decision. {remedy}"
        )
    elif 0 < per_decision < 1e-5:
        warnings.append(
            f"{typical}, so the discount's horizon is {1 / per_decision:.2g} decisions, more "
            f"than a critic can learn. {remedy}"
        )
    if trace_rate is not None and 1 < trace_rate * duration < math.inf:
        warnings.append(
            f"{typical}, so lam ** dt is {math.exp(-trace_rate * duration):.2g} and the trace is "
            f'under one decision long. Set time.lam_per = "decision", or time.lam = '
            f"{round(0.95 ** (1 / duration), 4 + max(0, int(math.log10(duration))))}"
        )
    return warnings
