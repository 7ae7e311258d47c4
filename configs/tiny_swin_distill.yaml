# tiny_swin_fast's encoder learns DINOv2-small's features, as in tiny_vit_distill. It follows no published recipe.
inherit: tiny_swin_fast
augment: {crop_area: 0.7}
train: {objective: distill, epochs: 24}
distill: {teacher: "hf:facebook/dinov2-small", teacher_size: 84, stored: true, patch_weight: 0, masked_weight: 0}
run: {val_every: 20%, log_every: 100}
optim: {lr: 8e-3}
