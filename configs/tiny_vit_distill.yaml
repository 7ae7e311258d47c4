# tiny_vit_fast's encoder learns DINOv2-small's features, on a CPU and with no labels. It follows no published recipe.
# The teacher sees each image once, at 84 px, since it costs forty times what the student does.
inherit: tiny_vit_fast
augment: {crop_area: 0.7}
train: {objective: distill, epochs: 30}
distill: {teacher: "hf:facebook/dinov2-small", teacher_size: 84, stored: true, patch_weight: 0, masked_weight: 0}
run: {val_every: 20%, log_every: 100}
