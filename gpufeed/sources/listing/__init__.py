"""Find a source's files, choose among them, and match them with their annotations."""
