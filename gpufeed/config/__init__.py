"""Pipeline files: from YAML text to the descriptions that a Pipeline takes. docs/pipelines.md has the format."""
