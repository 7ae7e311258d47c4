"""What a run leaves on disk: its folder, checkpoints, provenance and logs."""
