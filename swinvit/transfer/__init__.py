"""Downstream tasks and the protocols that score weights on them."""
