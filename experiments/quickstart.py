"""What `make train` runs: JobSelection with and without durations, beside the optimum."""

import datetime
from pathlib import Path

import jax
from matplotlib.figure import Figure

import jaxgae

LEARNERS = {"time-aware": "time.use_durations=true", "per-step": "time.use_durations=false"}


def main() -> None:
    out = Path("runs", f"quickstart-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    # Both runs evaluate with the same program, so the second need not compile it.
    jax.config.update("jax_compilation_cache_dir", "runs/compiled")
    tables = jaxgae.envs.JobSelection().tables()
    optimum = jaxgae.exact.solve(tables, objective="average").reward_rate

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    rates = {}
    for name, override in LEARNERS.items():
        print(f"Training {name} PPO on JobSelection", flush=True)
        config = jaxgae.Config.load("job_selection", override)
        result = jaxgae.train(config, out=out / name, progress=True)
        (rates[f"{name} PPO"],) = result.summary["eval"]["reward_rate"]
        steps = [row["step"] for row in result.metrics]
        axes.plot(steps, [row["reward_rate"] for row in result.metrics], label=f"{name} PPO")
    axes.axhline(optimum, color="black", linestyle="--", label="exact optimum")
    axes.set(title="JobSelection", xlabel="decisions", ylabel="reward per unit of time")
    axes.legend()
    figure.savefig(out / "comparison.png", dpi=120)

    print("\nReward per unit of time, over 1.28M simulated decisions:")
    for name, rate in {"exact optimum": optimum, **rates}.items():
        print(f"  {name:<16}{rate:.3f}  {rate / optimum:6.1%}")
    print(f"Plot: {out / 'comparison.png'}")


if __name__ == "__main__":
    main()
