"""The `arrays` source."""

from gpufeed.sources.arrays.source import Arrays

__all__ = ["Arrays"]
