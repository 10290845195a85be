"""Run every benchmark of JAX environments on the device that JAX finds, at sizes that fill it."""

import subprocess
import sys

from experiments.benchmarks.alternating import last_line

DESCRIBE = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind, jax.__version__)"
# Environments and seeds.
CPU_SIZES = ((64, 1), (4, 1), (4, 16))
ACCELERATOR_SIZES = ((4096, 1), (65_536, 1), (4096, 16), (64, 1024))

device = last_line(sys.executable, "-c", DESCRIBE)
print(device)
sizes = CPU_SIZES if device.startswith("cpu") else ACCELERATOR_SIZES
commands = [f"against_rejax --envs {envs} --seeds {seeds} --rounds 3" for envs, seeds in sizes]
for command in (*commands, "estimator", f"costs --envs {sizes[0][0]}", "first_result", "teams"):
    print(f"\n{command}\n", flush=True)
    subprocess.run([sys.executable, "-m", *f"experiments.benchmarks.{command}".split()], check=True)
