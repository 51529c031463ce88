"""A root of checkpoints: claiming a run, committing, listing, recovering and reading."""
