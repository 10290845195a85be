"""Every public name has a docstring with an example, which prints what it says."""

import doctest
import tempfile

import pytest

import jaxgae
from jaxgae.policies.policy import Policy

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxgae, jaxgae.envs, jaxgae.exact)
    for name in module.__all__
    if name not in ("envs", "exact")
} | {"Policy": Policy}


def marked(name):
    trains = any(call in PUBLIC[name].__doc__ for call in ("train(", "sweep(", ".tune(", ".init("))
    return pytest.param(name, marks=[pytest.mark.slow] * trains)


@pytest.mark.parametrize("name", [marked(name) for name in PUBLIC])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, None)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert outcome.attempted
    assert not outcome.failed
