"""The `dali` engine. DALI itself is imported by `graph` alone, and only when a graph is built."""
