"""The `ckptd` process: it takes parts from ranks, writes them, and sees saves committed."""
