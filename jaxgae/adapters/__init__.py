"""Other libraries' environments as ours: Python `simulators/`, and JAX `suites/`."""
