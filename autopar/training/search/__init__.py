"""The search for a training step's plan, around the planner's integer program."""
