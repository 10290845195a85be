"""Random keys as plain bits, which can be made without compiling anything."""

import operator
from typing import Any, Self

import jax
import numpy as np

from jaxgae.core.records import Record, static
from jaxgae.core.types import Key, Numbers


class KeyBits(Record):
    """Keys travel as plain bits: JAX's key reuse check takes a transposed key for a used one."""

    bits: Numbers
    generator: Any = static()

    @classmethod
    def of(cls, keys: Key) -> Self:
        return cls(bits=jax.random.key_data(keys), generator=jax.random.key_impl(keys))

    @classmethod
    def seeded(cls, *numbers: int) -> Self:
        """Hash some numbers into a key on the host. No run's own key has the same stream."""
        entropy = [operator.index(number) % 2**32 for number in numbers]
        return cls(bits=np.random.SeedSequence(entropy).generate_state(2), generator="threefry2x32")

    def keys(self) -> Key:
        return jax.random.wrap_key_data(self.bits, impl=self.generator)


def key_shape() -> jax.ShapeDtypeStruct:
    """Stands for a key where a function is only traced."""
    return jax.eval_shape(jax.random.key, 0)
