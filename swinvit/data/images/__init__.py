"""From an image's bytes to a model's input: decoding, cropping and augmentation."""
