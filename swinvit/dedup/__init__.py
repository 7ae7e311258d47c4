"""Finding copies of test images in the pretraining data."""
