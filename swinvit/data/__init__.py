"""From tar files to batches on the device."""
