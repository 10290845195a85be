"""Another optimiser: Muon for the hidden layers' matrices, and Adam for all else.

python -m experiments.recipes.muon
jaxgae train job_selection learner.optimizer=python:experiments.recipes.muon:muon_inside
"""

import jax
import optax

import jaxgae


def muon_inside(learning_rate: jax.Array) -> optax.GradientTransformation:
    """Muon orthogonalises a matrix's update, which does not suit a narrow head."""

    def label(path: tuple, parameter: jax.Array) -> str:
        return "muon" if parameter.ndim == 2 and "torso" in path[0].key else "adam"

    optimizers = {"muon": optax.contrib.muon(10 * learning_rate), "adam": optax.adam(learning_rate)}
    return optax.partition(optimizers, lambda params: jax.tree.map_with_path(label, params))


def main() -> list[int]:
    config = jaxgae.Config.load("job_selection", "total_steps=131072", "eval.max_steps=100")
    return jaxgae.train(config, optimizer=muon_inside).policy().act([0, 1, 2])[0].tolist()


if __name__ == "__main__":
    print("accepts each type of job:", main())
