"""python benchmarks/transfer.py DATA OUT PART [WEIGHTS ...]: transfer on real images. DATA holds the unpacked sets.

finetune            the published ViT-Ti on Flowers, and on EuroSAT split as VTAB is
probes WEIGHTS...   the linear probe on CIFAR-10, and the cost of the probes beside a pass for the features
fewshot WEIGHTS...  10 shots on CIFAR-10 and EuroSAT
captions            packs Tiny ImageNet with captions made from its labels, and writes a tokenizer for them
"""

import sys
from pathlib import Path

import numpy as np
from common import seconds

from swinvit.data.fields import Fields
from swinvit.data.randomness import permutation
from swinvit.data.shards.merging import merge_parts
from swinvit.data.shards.parts import write_part
from swinvit.data.shards.reader import Reader
from swinvit.data.shards.writer import Sample, write_shard
from swinvit.data.sources.opening import open_dataset
from swinvit.parallel.inference import Runner
from swinvit.transfer.features import Features
from swinvit.transfer.options import Options
from swinvit.transfer.protocols import Transfer

DATA, OUT = Path(sys.argv[1]).absolute(), Path(sys.argv[2])


def show(weights, results):
    for entry in results["results"]:
        print(
            f"{weights} {entry['task']} {entry['protocol']} {entry['setting']}: {entry['mean']:.1%} ± {entry['std'] or 0:.1%}, n = {entry['n']}",
            flush=True,
        )


def finetune():
    weights = "hf:timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    for task, protocol, size, steps in (("flowers-102", "finetune", 224, 50), ("eurosat", "vtab", 96, 150)):
        options = Options(
            lr=[0.01],
            set=[f"train.steps={steps}", "train.batch_size=24", f"data.image_size={size}", "augment.crop_area=0.5"],
        )
        show(weights, Transfer(weights, [f"{task}={DATA / task}"], OUT / task, options).run([protocol]))


def probes(*all_weights):
    for weights in all_weights:
        job = Transfer(weights, [f"cifar10={DATA}/cifar10"], OUT / Path(weights).name, Options())
        features, (task,) = (
            Features(job.model, Runner(job.model.card.preprocessing, job.ranks), job.out / "features"),
            job.tasks,
        )
        one_pass = seconds(lambda f=features, t=task: (f.of(t.pool), f.of(t.test)))
        rest = seconds(lambda j=job, w=weights: show(w, j.run(["fewshot", "linear"])))
        print(f"  features {one_pass:.1f} s, and with all the probes {1 + rest / one_pass:.2f} times that", flush=True)


def fewshot(*all_weights):
    for weights in all_weights:
        tasks = [f"{name}={DATA / name}" for name in ("cifar10", "eurosat")]
        show(
            Path(weights).name,
            Transfer(weights, tasks, OUT / Path(weights).name, Options(shots=[10], seeds=10)).run(
                ["fewshot_big_vision"]
            ),
        )


def captions():
    from timm.data import ImageNetInfo
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    dataset = open_dataset(str(DATA / "tiny-imagenet" / "train"))
    texts = [f"a photo of a {ImageNetInfo().label_name_to_description(name).split(',')[0]}" for name in dataset.classes]
    rows, images = permutation(0, len(dataset)), Reader(dataset).read(np.arange(len(dataset)))
    samples = (Sample(dataset.keys[row], images[row], [], texts[dataset.samples["label"][row]]) for row in rows)
    shard, scan = write_shard(OUT / "captioned" / "s-0.tar", samples)
    write_part(OUT / "part", shard, scan)
    merge_parts([shard], [OUT / "part"], OUT / "captioned" / "index", None, Fields())
    tokenizer = Tokenizer(models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["?"]))
    tokenizer.save(str(OUT / "tokenizer.json"))


globals()[sys.argv[3]](*sys.argv[4:])
