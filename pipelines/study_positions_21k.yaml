# Position embeddings (table 8 of the ViT paper), on ImageNet-21K:
#   swinvit run study_positions_21k --slurm data=<packed folder> exclude=<exclude.txt> task=imagenet=<folder>
variables:
  data: null
  exclude: null
  task: null
  out: runs/study_positions_21k
  recipe: [vit_b16_21k, train.epochs=30]
  nodes: 2
sweep:
  model.positions: [none, learned, learned_2d, sinusoidal]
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
