"""The shortcuts that a large team takes give what the long way gives."""

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxgae
from jaxgae.learners.ppo.advantages import Targets
from jaxgae.learners.ppo.sparse import SparseUpdate
from jaxgae.models.critics import Attention
from tests.rollouts import iterated, random_weights
from tests.toys import settings

EVENTS, MEMBERS = 16, 16


def test_attention_is_flaxs_with_the_same_parameters():
    rng = np.random.default_rng(0)
    members = rng.normal(size=(3, 4, 6)).astype(np.float32)
    present = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
    visible = present[:, None] & present[:, :, None]
    ours, flax = Attention(6, 2), nn.MultiHeadDotProductAttention(2)
    first = jax.jit(flax.init)(jax.random.key(0), members)
    chex.assert_trees_all_equal(
        first, jax.jit(ours.init)(jax.random.key(0), members, members, visible)
    )

    @jax.jit
    def compared(params):
        expected = flax.apply(params, members, mask=visible[:, None]) * present[..., None]
        return (expected, expected[:, 1:2], expected.sum(1)), (
            ours.apply(params, members, members, visible),
            ours.apply(params, members[:, 1:2], members, visible[:, 1:2]),
            ours.apply(params, members, present, method="total"),
        )

    moved = jax.tree.map(lambda x: x + rng.normal(0, 0.3, x.shape).astype(np.float32), first)
    chex.assert_trees_all_close(*compared(moved), rtol=1e-4, atol=1e-5)


def random_sequences(shapes, architecture, share_deciding):
    """Make the events one minibatch, in which members are absent and decide at random."""
    rng = np.random.default_rng(0)
    rows = jax.tree.map(lambda x: rng.uniform(0, 2, x.shape).swapaxes(0, 1).astype(x.dtype), shapes)
    present = rng.random((1, EVENTS, MEMBERS)) < 0.8
    deciding = present & (rng.random(present.shape) < share_deciding)
    each, of_values = present.shape, present.shape[: 3 if architecture.critic == "own" else 2]
    targets = Targets(
        advantage=rng.normal(size=each),
        value_target=rng.normal(size=of_values),
        value=rng.normal(size=of_values),
        valued=present if architecture.critic == "own" else None,
        baseline=rng.normal(size=each) if architecture.critic == "counterfactual" else None,
    )
    first = rng.random(each) < 0.2
    context = rows.context.replace(first=first, present=present, deciding=deciding, memory=None)
    return (rows.replace(context=context, log_prob=-rng.random(each)), targets), {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "mappo", "poca"])
def test_packed_decisions_give_the_whole_teams_loss_and_gradient(name):
    config = settings(
        f"algorithm={name}",
        *("env.id=JobCrew", f"env.kwargs.num_members={MEMBERS}", "env.num_envs=1"),
        *(f"learner.rollout_steps={EVENTS}", "learner.minibatches=1", "learner.value_clip=0.5"),
        "network.attention_size=8",
    )
    algorithm = jaxgae.make_algorithm(config)
    assert isinstance(algorithm.learner.update, SparseUpdate)
    state = jax.eval_shape(algorithm.init, jax.random.key(0))
    shapes = jax.eval_shape(algorithm.learner.collect, state)[1]
    hyper = algorithm.starts[0].hyperparameters
    state = state.replace(**vars(random_weights(algorithm.agent)), hyperparameters=hyper)
    setup = algorithm.learner.setup

    def counting_slots(minibatch):
        total, terms = jaxgae.default_loss(minibatch)
        return total, {**terms, "slots": minibatch.decided.size}

    # A user's loss is never packed, and must train the same all the same.
    step, whole = (
        jax.jit(lambda sequences, update=update: update.gradients(state, sequences))
        for update in (
            SparseUpdate(setup, counting_slots),
            SparseUpdate(setup, users_loss=counting_slots),
        )
    )
    for share_deciding, packed in ((0.08, True), (0.0, True), (0.5, False)):
        sequences = random_sequences(shapes, algorithm.agent.architecture, share_deciding)
        found, expected = step(sequences), whole(sequences)
        assert (found[1].pop("slots") < expected[1].pop("slots")) == packed
        chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_large_team_learns_the_same_on_two_devices_with_unequal_numbers_of_decisions():
    config = settings(
        *("env.id=JobCrew", f"env.kwargs.num_members={MEMBERS}", "total_steps=512"),
        *("learner.epochs=1", "learner.max_gradient_norm=1e9", "learner.target_kl=0.03"),
        *("network.hidden=[8]", "network.shared=true", "network.attention_size=8"),
    )
    algorithm = jaxgae.make_algorithm(config)
    assert isinstance(algorithm.learner.update, SparseUpdate)

    def outcome(devices):
        state, metrics = iterated(algorithm, 2, devices)
        return state.weights, state.optimizer, metrics

    chex.assert_trees_all_close(outcome(2), outcome(1), rtol=1e-3, atol=1e-5)
