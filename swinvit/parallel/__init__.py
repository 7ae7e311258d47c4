"""Running one model on many devices: ranks, DDP and ZeRO, and what is done to each block."""
