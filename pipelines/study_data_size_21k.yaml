# Transfer against the size of the pretraining set, at equal steps (figure 4 of the ViT paper), on ImageNet-21K:
#   swinvit run study_data_size_21k --slurm data=<packed folder> exclude=<exclude.txt> task=imagenet=<folder>
variables:
  data: null
  exclude: null
  task: null
  out: runs/study_data_size_21k
  recipe: [vit_b16_21k, train.steps=100000]
  nodes: 2
sweep:
  data.fraction: [0.03, 0.1, 0.3, 1.0]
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
