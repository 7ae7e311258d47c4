# Transfer against compute for ViT, Swin and a BiT-style ResNet (figure 5 of the ViT paper), on ImageNet-21K:
#   swinvit run study_compute_21k --slurm data=<packed folder> exclude=<exclude.txt> task=imagenet=<folder>
variables:
  data: null
  exclude: null
  task: null
  out: runs/study_compute_21k
  recipe: [vit_b16_21k]
  nodes: 2
sweep:
  - {name: vit-b32-7, model.name: vit_base_patch32_224, train.epochs: 7}
  - {name: vit-b16-30, model.name: vit_base_patch16_224, train.epochs: 30}
  - {name: vit-l16-30, model.name: vit_large_patch16_224, train.epochs: 30}
  - {name: swin-t-7, model.name: swin_tiny_patch4_window7_224, train.epochs: 7}
  - {name: swin-b-30, model.name: swin_base_patch4_window7_224, train.epochs: 30}
  - {name: swin-l-30, model.name: swin_large_patch4_window7_224, train.epochs: 30}
  - {name: bit-50x1-7, model.name: "timm:resnetv2_50x1_bit", model.weight_init: null, train.epochs: 7}
  - {name: bit-101x1-30, model.name: "timm:resnetv2_101x1_bit", model.weight_init: null, train.epochs: 30}
  - {name: bit-152x2-30, model.name: "timm:resnetv2_152x2_bit", model.weight_init: null, train.epochs: 30}
stages:
  pretrain:
    each: true
    command: pretrain {recipe} data.train={data} data.exclude={exclude} run.dir={out}/{point} {settings}
    sbatch: --nodes={nodes} --time=24:00:00
  transfer:
    each: true
    command: transfer {out}/{point} --task={task} --out {out}/{point}/transfer/final
  report:
    command: report {out}/{point} --out {out}/report.html
