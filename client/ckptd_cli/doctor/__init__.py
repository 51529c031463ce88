"""`ckpt doctor`: real saves that prove a cluster. `checks.py` lists what is tried, in order."""
