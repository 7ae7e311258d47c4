# ViT-L/16 on ImageNet-21K, from the download to the results table:
#   swinvit run vit_l16_21k --slurm source=/data/winter21_whole.tar out=/scratch/vit_l16 \
#     task=imagenet=/data/imagenet task=cifar10=download task=pets=download
# Run `swinvit stage` with the same tasks first where compute nodes have no internet.
variables:
  source: null
  task: null
  out: runs/vit_l16_21k
  recipe: vit_l16_21k
  nodes: 4
  settings: []
stages:
  pack:
    command: pack {source} {out}/packed --holdout 2 --merge-duplicates
    parts: 32
  dedup:
    command: dedup {out}/packed --against={task} --out {out}/dedup
    parts: 8
  pretrain:
    command: >
      pretrain {recipe} data.train={out}/packed data.exclude={out}/dedup/exclude.txt run.dir={out}/run
      transfer.tasks.{task} transfer.final=[] {settings}
    sbatch: --nodes={nodes} --time=24:00:00
  transfer:
    command: transfer {out}/run --task={task} --protocol finetune --rule vit --seeds 3 --out {out}/run/transfer/final
    parts: 16
  report:
    command: report {out}/run --out {out}/report.html
