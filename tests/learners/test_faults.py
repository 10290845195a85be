import jax.numpy as jnp
import numpy as np
import pytest

import jaxgae
from jaxgae.learners.faults import first_fault, raise_fault
from tests.rollouts import collect_rows, random_weights
from tests.toys import Bandit, settings


@pytest.fixture(scope="module")
def collected():
    algorithm = jaxgae.make_algorithm(settings(), env=Bandit(rewards=(1, 1), durations=(0, 1)))
    weights = random_weights(algorithm.agent)
    _, rows = collect_rows(algorithm.driver, algorithm.agent, weights, 5)
    mask = jnp.ones((5, 4, 2), bool)
    return algorithm.agent, rows.replace(context=rows.context.replace(action_mask=mask))


@pytest.mark.parametrize(
    ("record", "field", "value", "message"),
    [
        ("timestep", "duration", -1, "a duration that is negative"),
        ("timestep", "duration", np.inf, "a duration that is negative or not finite"),
        ("timestep", "reward", np.nan, "a reward that is not finite"),
        ("context", "observation", np.nan, "an observation that is not finite"),
        ("context", "action_mask", False, "an action mask that allows nothing"),
    ],
)
def test_bad_data_is_reported_with_its_place(collected, record, field, value, message):
    agent, rows = collected
    assert first_fault(agent, rows)[0] == -1
    part = getattr(rows, record)
    spoiled = getattr(part, field).at[3, 2].set(value).at[4, 0].set(value)
    fault = first_fault(agent, rows.replace(**{record: part.replace(**{field: spoiled})}))
    with pytest.raises(jaxgae.TrainingError, match=f"environment 2 at its step 104 gave {message}"):
        raise_fault(np.asarray(fault), 100, "here")
