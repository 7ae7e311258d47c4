"""Opening and exporting weights: our checkpoints, timm's folders and transformers'."""
