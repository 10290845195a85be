"""Measure all of docs/results.md again: python -m experiments.results [FOLDER]

The folder holds Taillard's ta01 to ta10. Without it, only their table is left out. The scripts'
stored runs are deleted first, since other code may have trained them.
"""

import shutil
import subprocess
import sys

from experiments.common import RUNS

SCRIPTS = "operations", "scheduling.queues", "defaults", "time_matters", "calibration"


def main(arguments: list[str]) -> None:
    shutil.rmtree(RUNS, ignore_errors=True)
    for script, *own in [*([name] for name in SCRIPTS), ["scheduling.shops", *arguments]]:
        print(f"## {script}\n", flush=True)
        subprocess.run([sys.executable, "-m", f"experiments.{script}", *own], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
