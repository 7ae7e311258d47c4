# Captioning pretraining of ViT-B/16, after "Cap" in Tschannen et al. (2023): a decoder as wide as the encoder and half
# as deep, and captions of up to 64 tokens. The data needs a .txt member for each image.
# Departures: AdamW and T5's tokenizer, and no parallel prediction. The length and the batch are placeholders for your
# own data's; nothing this large has been trained with it.
model: {name: vit_base_patch16_224, pool: mean, weight_init: big_vision}
data: {exclude: required, image_size: 224, val_crop: 1.0, val_squash: true}
augment: {crop: none, flip: false}
train: {objective: caption, epochs: 10, batch_size: 8192}
caption: {depth: 6, heads: 12, max_tokens: 64}
optim: {name: adamw, lr: 1e-3, betas: [0.9, 0.95], weight_decay: 0.1, clip: 1.0, warmup: 10000, schedule: cosine}
transfer: {every: 1 epoch, protocols: [fewshot]}
