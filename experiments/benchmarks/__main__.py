"""Run every benchmark of JAX environments on the device that JAX finds, at sizes that fill it."""

import argparse
import importlib.util
import subprocess
import sys

from experiments.benchmarks.alternating import last_line

DESCRIBE = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind, jax.__version__)"
# Environments and seeds.
CPU_SIZES = ((64, 1), (4, 1), (4, 16), (4, 11))
ACCELERATOR_SIZES = ((4096, 1), (65_536, 1), (4096, 16), (64, 1024))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer-python", help="a Python that already has rejax installed")
peer_python = parser.parse_args().peer_python
peer = ["--peer-python", peer_python] if peer_python else []
if importlib.util.find_spec("rlax") is None:
    sys.exit("the estimator's benchmark needs rlax: pip install rlax")

device = last_line(sys.executable, "-c", DESCRIBE)
print(device)
sizes = CPU_SIZES if device.startswith("cpu") else ACCELERATOR_SIZES
commands = [
    *(["against_rejax", f"--envs={n}", f"--seeds={seeds}", *peer] for n, seeds in sizes),
    ["first_result", *peer],
    ["second_call", *peer],
    ["estimator"],
    ["costs", f"--envs={sizes[0][0]}"],
    ["features"],
    ["acting"],
]
failed = []
for name, *arguments in commands:
    print("\n", name, *arguments, "\n", flush=True)
    if subprocess.call([sys.executable, "-m", f"experiments.benchmarks.{name}", *arguments]):
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
