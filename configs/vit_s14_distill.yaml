# ViT-S/14 learns DINOv2-base's features, after pretrain/run_pretrain.sh of Proteus (Zhang et al., 2024).
# Departures: the second pass hides half of the patches of every image, not of every other one, and at random places.
# The class token has a loss of its own, and is left out of that of the patches. The images are only cropped and flipped.
model: {name: vit_small_patch14_dinov2}
data: {exclude: required, image_size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
train: {objective: distill, epochs: 300, batch_size: 512}
distill: {teacher: "hf:facebook/dinov2-base", patch_weight: 1, masked_weight: 1}
optim: {name: adamw, lr: 5e-4, weight_decay: 0.05, clip: 0, warmup: 5 epochs, final_lr: 1e-5}
transfer: {every: 20 epochs, protocols: [knn], final: [linear]}
