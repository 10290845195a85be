"""The public functions."""

from jaxgae.api.evaluation import compare, evaluate
from jaxgae.api.explanation import explain
from jaxgae.api.launch import recover
from jaxgae.api.policies import load_policy, plot
from jaxgae.api.recording import record
from jaxgae.api.rule_tuning import tune_rule
from jaxgae.api.sweeps import sweep
from jaxgae.api.training import make_algorithm, resume, train
from jaxgae.api.tuning import tune

__all__ = [
    "compare",
    "evaluate",
    "explain",
    "load_policy",
    "make_algorithm",
    "plot",
    "record",
    "recover",
    "resume",
    "sweep",
    "train",
    "tune",
    "tune_rule",
]
