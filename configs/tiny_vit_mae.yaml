# tiny_vit_fast's encoder as a masked autoencoder (He et al., 2022), on a CPU. It follows no published recipe.
inherit: tiny_vit_fast
augment: {crop_area: 0.5}
ramp: {stages: []}
train: {objective: mae, epochs: 32}
mae: {decoder_dim: 64, decoder_depth: 1, decoder_heads: 2}
run: {val_every: 20%, log_every: 100}
transfer: {final: [finetune], options: {rule: layerwise}}
