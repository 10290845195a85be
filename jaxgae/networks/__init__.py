"""From raw observations to a policy and a value."""
