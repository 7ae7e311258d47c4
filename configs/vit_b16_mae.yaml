# ViT-B/16 as a masked autoencoder, from PRETRAIN.md of He et al. (2022), whose rate per 256 images is multiplied out.
# Frozen features understate such weights, so the run ends with fine-tuning.
# Departures: the patch embedding starts as torch's layers do, and the class token at zero.
model: {name: vit_base_patch16_224, positions: sinusoidal, weight_init: xavier}
data: {exclude: required, image_size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
augment: {crop_area: 0.2}
train: {objective: mae, epochs: 800, batch_size: 4096}
optim: {name: adamw, lr: 2.4e-3, betas: [0.9, 0.95], weight_decay: 0.05, clip: 0, warmup: 40 epochs}
run: {val_every: 20 epochs, milestone_every: 100 epochs}
transfer: {protocols: [], final: [finetune], options: {rule: mae}}
