# Swin-B with SimMIM, from Microsoft's configs/simmim/simmim_pretrain__swin_base__img192_window6__800ep.yaml (Xie et al.,
# 2022), whose rates per 512 images are multiplied out. Frozen features understate such weights, so the run ends with
# fine-tuning. Departures: that follows swinvit's rule `layerwise`, and not their own.
model: {name: swin_base_patch4_window6_192}
data: {exclude: required, image_size: 192, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
augment: {crop_area: 0.67}
train: {objective: simmim, epochs: 800, batch_size: 2048}
optim: {name: adamw, lr: 4e-4, weight_decay: 0.05, clip: 5.0, warmup: 10 epochs, start_lr: 2e-6, schedule: steps, drops: [700 epochs]}
run: {val_every: 20 epochs, milestone_every: 100 epochs}
transfer: {protocols: [], final: [finetune], options: {rule: layerwise}}
