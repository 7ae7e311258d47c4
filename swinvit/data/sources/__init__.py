"""From what a user typed to an opened data set."""
