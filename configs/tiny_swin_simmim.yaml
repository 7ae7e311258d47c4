# tiny_swin_fast's encoder with SimMIM (Xie et al., 2022), on a CPU. It follows no published recipe.
inherit: tiny_swin_fast
augment: {crop_area: 0.67}
ramp: {stages: []}
train: {objective: simmim, epochs: 20}
simmim: {cell: 8}
optim: {lr: 4e-3}
run: {val_every: 20%, log_every: 100}
transfer: {final: [finetune], options: {rule: layerwise}}
