"""When the host takes over from the compiled program."""

import dataclasses

_SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """Counts of iterations. Chunks end on their multiples, wherever a run was resumed."""

    total: int
    log_every: int
    checkpoint_every: int | None
    keep_checkpoints: int | None
    evaluate_every: int | None = None

    def next_stop(self, done: int) -> int:
        periods = filter(None, (self.log_every, self.checkpoint_every, self.evaluate_every))
        return min(self.total, *((done // period + 1) * period for period in periods))

    def wants_evaluation(self, done: int) -> bool:
        return bool(self.evaluate_every and (done % self.evaluate_every == 0 or done == self.total))

    def wants_checkpoint(self, done: int, seconds_since_last: float) -> bool:
        if self.checkpoint_every:
            return done % self.checkpoint_every == 0
        return seconds_since_last > _SECONDS_BETWEEN_CHECKPOINTS
