"""Converting, averaging and comparing checkpoints, a few megabytes at a time."""
