# A Swin of 0.3M parameters for a CPU and images of 32 to 64 px: Liu et al. (2021) scaled down to three stages with
# 4x4 windows. At 64 px the first two stages shift their windows. Trained as tiny_vit is, but longer.
inherit: tiny_vit
model: {name: swin_tiny_patch4_window4_64, dim: 24, depth: [2, 2, 2], heads: [1, 2, 4]}
train: {epochs: 8}
