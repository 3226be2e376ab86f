"""What is kept on a device: budgets, uploads and caches."""
