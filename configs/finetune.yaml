# Continues from published weights on your own labelled images. It follows no paper: this is AdamW with layer-wise
# decay (Bao et al., 2022), a new head and mild crops. Any other weights can be given as model.init.
model: {init: "hf:facebook/dinov2-small"}
data: {image_size: 224}
augment: {crop_area: 0.35}
train: {epochs: 20, batch_size: 32, label_smoothing: 0.1}
optim: {name: adamw, lr: 1e-4, layer_decay: 0.75, weight_decay: 0.05, warmup: 10%, schedule: cosine}
run: {log_every: 10}
