"""PPO, A2C, MAPPO and POCA. Start at learner.py."""
