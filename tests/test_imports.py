import subprocess
import sys

import pytest

import jaxgae


def run(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


@pytest.mark.slow
def test_the_estimators_load_no_trainer_library():
    loaded = run(
        "import sys; from jaxgae import gae; gae([1.], [0.], [0.], gamma=.9, lam=.9);"
        "print([name for name in ('flax', 'optax', 'gymnasium') if name in sys.modules])"
    )
    assert loaded.stdout.strip() == "[]"


@pytest.mark.slow
def test_importing_changes_no_jax_setting():
    run(
        "import jax; before = dict(jax.config.values); from jaxgae import *;"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )


def test_every_exported_name_resolves():
    assert all(hasattr(jaxgae, name) for name in jaxgae.__all__)
    assert not hasattr(jaxgae, "missing")
