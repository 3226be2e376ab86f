"""The primitives in torch operations: one code path for every device, and the reference for the other backends."""
