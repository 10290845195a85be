"""Running any learner: chunks, devices, machines and signals."""
