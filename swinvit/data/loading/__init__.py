"""From the order to batches on the device."""
