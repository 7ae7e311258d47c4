"""From gradients to new weights: parameter groups, the update rules and the learning rate."""
