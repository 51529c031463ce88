"""Reading the formats of other programs, through the same interface as ckptd's own."""
