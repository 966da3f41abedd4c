"""`@phi.optimizer`: from a rule to its op and its class."""
