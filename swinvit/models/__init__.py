"""ViT, Swin and the Transformer they are made of. Nothing here knows of ranks or compilation."""
