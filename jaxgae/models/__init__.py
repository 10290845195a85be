"""From raw observations to a distribution over actions, and a value."""
