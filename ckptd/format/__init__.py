"""What a checkpoint is made of. Pure: nothing here does I/O."""
