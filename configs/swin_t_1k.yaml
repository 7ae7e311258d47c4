# Swin-T on ImageNet-1K, from section 4.1 of Liu et al. (2021) and Microsoft's swin_tiny_patch4_window7_224.yaml.
# Departures: those of swin_t_21k.
inherit: swin_t_21k
model: {drop_path: 0.2}
data: {exclude: null}
train: {epochs: 300, batch_size: 1024}
optim: {warmup: 20 epochs}
run: {milestone_every: 0}
