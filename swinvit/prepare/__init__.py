"""Getting data ready for training: `pack` and `audit`."""
