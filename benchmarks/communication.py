"""What each back end sends, and how long its bf16 step takes on a slow link, beside DeepSpeed's own bf16 mode and FSDP2.

python benchmarks/communication.py          two ranks in two network namespaces; needs root and iproute2
"""

import gc
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batch_of

import swinvit
from swinvit.jobs.estimates import Cluster, network_seconds
from swinvit.parallel.choosing import backend_for
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import join
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.memory import size_of
from swinvit.train.preparing import Prepared

SETTINGS = ["model.dim=384", "model.depth=12", "data.image_size=32", "train.batch_size=64", "train.precision=bf16"]
IMAGES, CLASSES = 32, 10  # for each rank
PASSES, WARM_UP, ROUNDS = 2, 3, 5  # the sides take turns in each pass, so that a slow spell does not hit just one
# What a parameter costs under stage 1 where nothing travels in bf16. The link is slowed until that takes half a step.
FP32_BYTES = 12.2


def new_objective():
    return build_objective(swinvit.load_recipe("tiny_vit", SETTINGS), list(map(str, range(CLASSES))))


@contextmanager
def ours(stage, images, labels):
    layout = Layout(stage, False, "bf16", False)
    objective = backend_for(layout).build(new_objective, join())
    engine, batch = Engine(Prepared(objective, layout, join()), layout, join()), batch_of(images, labels)
    yield lambda: engine.update([batch], 1e-4)
    engine.close()


@contextmanager
def deepspeed_bf16(stage, images, labels):
    """With our bucket sizes, and like us it lets go of the weights under stage 3."""
    import deepspeed

    model = new_objective().model
    for norm in model.modules():
        if isinstance(norm, torch.nn.LayerNorm):
            norm.__class__ = torch.nn.LayerNorm
    config = backend_for(Layout(stage, False, "bf16", False)).config(model)
    config["zero_optimization"].pop("compute_grad_norm", None)
    config |= {"bf16": {"enabled": True}, "gradient_clipping": 1.0}
    for block in model.blocks if stage == 3 else []:
        deepspeed.utils.set_z3_leaf_module(block, True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)

    def step():
        engine.backward(F.cross_entropy(engine(images.bfloat16()).float(), labels))
        engine.step()

    yield step
    engine.destroy()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def plain_step(model, forward, labels):
    optimizer = adamw(model)

    def step():
        F.cross_entropy(forward().float(), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


@contextmanager
def fsdp2(stage, images, labels):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = new_objective().model, init_device_mesh("cpu", (2,))
    for part in [*model.blocks, model]:
        fully_shard(part, mesh=mesh, reshard_after_forward=stage == 3, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    yield plain_step(model, lambda: model(images), labels)


@contextmanager
def ddp_bf16(stage, images, labels):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model = torch.nn.parallel.DistributedDataParallel(new_objective().model, gradient_as_bucket_view=True)
    model.module.residual_dtype = torch.bfloat16
    model.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
    yield plain_step(model, torch.autocast("cpu", torch.bfloat16)(lambda: model(images)), labels)


SIDES = {
    0: [ours, ddp_bf16],
    1: [ours, deepspeed_bf16],
    2: [ours, deepspeed_bf16, fsdp2],
    3: [ours, deepspeed_bf16, fsdp2],
}


def bytes_on_the_link():
    return sum(int(Path(f"/sys/class/net/link/statistics/{way}_bytes").read_text()) for way in ("rx", "tx"))


def measure(step):
    """Seconds and bytes a step. Each end of the stretch has one gather under way, if the side leaves one."""
    step()
    before, times = bytes_on_the_link(), []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times), (bytes_on_the_link() - before) / ROUNDS


@contextmanager
def slowed_to(bytes_a_second):
    shaping = ["tbf", "rate", f"{int(8 * bytes_a_second)}bit", "burst", "128kb", "latency", "200ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "link", "root", *shaping], check=True)
    yield
    subprocess.run(["tc", "qdisc", "del", "dev", "link", "root"], check=True)


def show(stage, side, fast, slow, sent, size, rate):
    line = f"stage {stage} {side.__name__:15} {sent / size.weights:5.2f} bytes  {fast:.2f} s, slowed {slow:.2f} s"
    if side is ours:
        cluster = Cluster(gpus=2, gpus_per_node=1, network_gb_s=rate / 1e9)
        planned = fast + network_seconds(size, fast, Layout(stage, False, "bf16", False), cluster)
        line += f", planned {planned:.2f} s for {rate / 1e6:.0f} MB/s"
    print(line, flush=True)


def on_a_rank():
    ranks, size, rate = join(), size_of(new_objective()), None
    torch.set_num_threads(1)
    images, labels = torch.randn(IMAGES, 3, 32, 32), torch.randint(CLASSES, (IMAGES,))
    for stage, sides in SIDES.items():
        results = {side: [] for side in sides}
        for side in sides * PASSES:
            with side(stage, images, labels) as step:
                for _ in range(WARM_UP):
                    step()
                fast, _ = measure(step)
                rate = rate or ranks.gather(FP32_BYTES / 2 * size.weights / fast)[0]
                with slowed_to(rate):
                    results[side].append((fast, *measure(step)))
            gc.collect()
        for side, passes in results.items() if ranks.leads else []:
            show(stage, side, *map(min, zip(*passes)), size, rate)
    dist.barrier()
    os._exit(0)


def in_two_namespaces():
    names = [f"swinvit-{os.getpid()}-{rank}" for rank in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add name link netns {names[0]} type veth peer name link netns {names[1]}")
        ranks = []
        for rank, (name, core) in enumerate(zip(names, os.sched_getaffinity(0))):
            ip(f"-n {name} address add 10.77.0.{rank + 1}/24 dev link")
            ip(f"-n {name} link set dev link up")
            ip(f"-n {name} link set dev lo up")
            job = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "link"}
            job |= {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1"}
            command = ["ip", "netns", "exec", name, "taskset", "-c", str(core), sys.executable, __file__]
            ranks.append(subprocess.Popen(command, env=os.environ | job))
        for rank in ranks:
            rank.wait()
    finally:
        for name in names:
            ip(f"netns delete {name}")


if __name__ == "__main__":
    on_a_rank() if "RANK" in os.environ else in_two_namespaces()
