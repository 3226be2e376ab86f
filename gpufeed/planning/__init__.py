"""Recipes, the plans that run them, and their explanation."""
