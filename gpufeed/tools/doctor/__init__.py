"""Answer "why is my GPU idle?": check the machine, or watch a training script and name what slows it."""
