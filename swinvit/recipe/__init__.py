"""What to train: the typed schema, and loading it from YAML and overrides."""
