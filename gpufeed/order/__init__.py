"""Which samples come when: epochs, samplers, shards, and the state that resumes them."""
