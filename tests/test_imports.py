import subprocess
import sys

import pytest

import jaxgae

CODE = """
import sys, jax
before = dict(jax.config.values)
from jaxgae import gae
gae([1.], [0.], [0.], gamma=.9, lam=.9)
print([name for name in ("flax", "optax", "gymnasium") if name in sys.modules])
from jaxgae import *
print([name for name, value in before.items() if jax.config.values[name] != value])
"""


@pytest.mark.slow
def test_the_estimators_load_no_trainer_library_and_no_import_changes_a_jax_setting():
    loaded, changed = subprocess.check_output([sys.executable, "-c", CODE], text=True).splitlines()
    assert (loaded, changed) == ("[]", "[]")


def test_every_exported_name_resolves():
    assert all(hasattr(jaxgae, name) for name in jaxgae.__all__)
    assert not hasattr(jaxgae, "missing")
