"""Names for arrays by their shape, and for trees by what they hold.

T counts steps, B environments and A a team's members. An axis in brackets exists only for a team.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar

if TYPE_CHECKING:
    from jax import Array
else:
    Array = Any  # A simulator's worker reads these names, and starts sooner without JAX.

Key: TypeAlias = Annotated[Array, "a random key"]
Scalar: TypeAlias = Annotated[Array, "float32 []"]
PerEnv: TypeAlias = Annotated[Array, "B (A)"]
PerStep: TypeAlias = Annotated[Array, "T B"]
PerDecision: TypeAlias = Annotated[Array, "T B (A)"]
Values: TypeAlias = Annotated[Array, "T B (A), and without A from a central critic"]
Features: TypeAlias = Annotated[Array, "float32 ... F"]
Metrics: TypeAlias = dict[str, Array]

# A type checker cannot follow these: they are trees, or None for some environments, or whatever a
# user wrote.
Numbers: TypeAlias = Annotated[Any, "a Python number, a list, or a NumPy or JAX array"]
Flags: TypeAlias = Annotated[Any, "bool ... (A), or None where all are true"]
Observation: TypeAlias = Annotated[Any, "a tree like the observation space"]
Action: TypeAlias = Annotated[Any, "a tree like the action space"]
Mask: TypeAlias = Annotated[Any, "an action mask in any form that masks.flatten reads, or None"]
FlatMask: TypeAlias = Annotated[Any, "bool ... choices, or None"]
Heads: TypeAlias = Annotated[Any, "a tree like the action space, of logits and (mean, log_std)"]
Params: TypeAlias = Annotated[Any, "a tree of parameters"]
Statistics: TypeAlias = Annotated[Any, "the Moments of the observation's boxes, or None"]
Memory: TypeAlias = Annotated[Any, "a tree of arrays that is carried from step to step"]
EnvState: TypeAlias = Annotated[Any, "the tree that a JAX environment carries"]
EnvSource: TypeAlias = Annotated[Any, "an environment of any kind, its factory, its id, or None"]
Noise: TypeAlias = Annotated[Any, "a tree of random numbers that were drawn beforehand"]
PyTree: TypeAlias = Annotated[Any, "any tree of arrays"]

Sample: TypeAlias = Annotated[tuple[Array, ...], "the raw draw [..., entries] of each leaf"]
Places: TypeAlias = Annotated[tuple[int, ...], "some members, by their place on the member axis"]
Info: TypeAlias = Mapping[str, Numbers]
EnvParameters: TypeAlias = dict[str, Numbers]
MeasureKind: TypeAlias = Literal["sum", "last", "mean", "rate", "time_mean"]
Tree = TypeVar("Tree")
