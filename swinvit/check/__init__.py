"""`swinvit gpu-check`: the acceptance test of a machine or cluster."""
