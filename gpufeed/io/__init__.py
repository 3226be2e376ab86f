"""Files, text, archives and image formats."""
