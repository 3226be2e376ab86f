"""Recipes: which columns a batch reads, the steps on them, and the shape of the batch."""
