"""`predict` and `embed`: running weights over any images, labelled or not."""
