"""Pipelines, and work that runs beside training, here or through Slurm."""
