"""The public functions."""

from jaxgae.api.policies import evaluate, load_policy, plot
from jaxgae.api.sweeps import sweep
from jaxgae.api.training import make_algorithm, resume, train

__all__ = ["evaluate", "load_policy", "make_algorithm", "plot", "resume", "sweep", "train"]
