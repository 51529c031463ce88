"""From tensors to shared memory: the plan, the pool, and the copies."""
