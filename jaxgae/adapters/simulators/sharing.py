"""What a driver asks of the machines that share its simulators."""

import contextlib

from jax.tree_util import Partial

from jaxgae.core.errors import ConfigError
from jaxgae.core.types import PyTree, Tree


class Sharing:
    """Each machine steps its own rows of a batch, and all get every row. This one is alone."""

    machines = 1

    def each(self, num_envs: int) -> int:
        """Return how many of a run's environments a machine has."""
        if num_envs % self.machines:
            raise ConfigError(
                f"{self.machines} machines cannot share {num_envs} simulators evenly: make "
                f"env.num_envs a multiple of {self.machines}"
            )
        return num_envs // self.machines

    def own(self, tree: Tree, axis: int = 0) -> Tree:
        """Return this machine's rows."""
        return tree

    def joined(self, tree: Tree, axis: int = 0) -> Tree:
        """Return the rows of all machines, given this one's."""
        return tree

    def as_on_first(self, tree: Tree) -> Tree:
        """Return the first machine's arrays, since unlike processors round differently."""
        return tree

    def told(self, news: PyTree) -> list[PyTree]:
        """Return what each machine has to say, in JSON's types."""
        return [news]

    def narrowed(self, explore: Partial | None) -> Partial | None:
        """Fit a function of the whole batch's policy to this machine's rows."""
        return explore

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If any machine fails inside, all raise the same error, and so stay in step."""
        return contextlib.nullcontext()


ALONE = Sharing()
