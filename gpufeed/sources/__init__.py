"""Where a pipeline's samples come from. docs/pipelines.md describes each."""

from gpufeed.sources.image_folder import ImageFolder

__all__ = ["ImageFolder"]
