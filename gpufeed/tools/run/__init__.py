"""`gpufeed run` and `gpufeed.patch()`: swap the loader of a script without editing it."""
