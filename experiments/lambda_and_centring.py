"""Lambda per unit of time against per decision, with and without centring."""

import numpy as np
from matplotlib.figure import Figure

import jaxgae
from experiments.common import SEEDS, interval, print_table, run_all, save, with_interval
from experiments.time_matters import BRIEF_EVALUATION, PROBLEMS, optimal_rate, percent_of_optimum

COMPARED = "two_state", "replacement", "admission"
BUDGET = "total_steps=262_144"
LAM = 0.9
TRACES = "per decision", "per time, matched", "per time, as is"


def config(problem: str, lam_per: str, lam: float, centred: bool) -> jaxgae.Config:
    time = f"time.lam_per={lam_per}", f"time.lam={lam}", f"time.center_rewards={centred}"
    return jaxgae.Config.load(problem, SEEDS, BUDGET, BRIEF_EVALUATION, *time)


def main() -> None:
    first = run_all({problem: config(problem, "decision", LAM, True) for problem in COMPARED})
    configs = {}
    for problem in COMPARED:
        # "Matched" decays as much over an untrained policy's mean decision as LAM does.
        duration = first[problem].curve("duration")[1][:, 0].mean()
        matched = LAM ** (1 / float(f"{duration:.2g}"))
        forms = ("decision", LAM), ("time", matched), ("time", LAM)
        for trace, form in zip(TRACES, forms, strict=True):
            for centred in (True, False):
                configs[problem, trace, centred] = config(problem, *form, centred)
    shares = {}
    for case, run in run_all(configs).items():
        env = PROBLEMS[case[0]]()
        shares[case] = percent_of_optimum(run.exact_rates(env), optimal_rate(env))

    names = [PROBLEMS[problem].__name__ for problem in COMPARED]
    rows = [
        (trace, label, *(with_interval(shares[problem, trace, centred], 1) for problem in COMPARED))
        for centred, label in ((True, "on"), (False, "off"))
        for trace in TRACES
    ]
    print_table(("lambda", "centring", *names), rows)

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, problem, name in zip(figure.subplots(1, 3), COMPARED, names, strict=True):
        for centred, label, shift in ((True, "centred", -0.1), (False, "not centred", 0.1)):
            samples = np.array([shares[problem, trace, centred] for trace in TRACES]).T
            axes.errorbar(np.arange(3) + shift, *interval(samples), fmt="o", capsize=4, label=label)
        axes.set_xticks(range(3), [trace.replace(", ", ",\n") for trace in TRACES])
        axes.set(title=name, ylabel="% of the optimal rate")
        axes.ticklabel_format(axis="y", useOffset=False)
    figure.axes[0].legend(title="5 seeds, 95% intervals")
    save(figure, "lambda_and_centring")


if __name__ == "__main__":
    main()
