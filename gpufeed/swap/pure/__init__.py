"""Datasets whose `__getitem__` provably only looks samples up. They become recipes, and their code never runs."""
