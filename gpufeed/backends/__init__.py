"""What decodes images and runs primitives on them."""
