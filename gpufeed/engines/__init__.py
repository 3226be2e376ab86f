"""The engines: `resident`, `torch` and `dali` run a recipe, and `workers` runs any Dataset."""
