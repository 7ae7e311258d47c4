"""Addresses, and fetching shards from other machines."""
