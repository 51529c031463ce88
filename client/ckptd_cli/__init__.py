"""The `ckpt` command. It imports no torch, so that it answers at once."""
