"""What `accelerate launch` is told is honoured or refused. The variables come from accelerate's own code."""

import json
import os
from unittest import mock

import pytest
import torch
import yaml
from accelerate.commands import launch
from helpers import ROOT

import swinvit
from swinvit.errors import UserError
from swinvit.parallel.choosing import backend_for, choose_layout

# As transformers' documentation has them, with "auto" for what the training script decides.
USUAL_STAGE_3 = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16},
    "bf16": {"enabled": True},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": 5e6,
        "stage3_prefetch_bucket_size": "auto",
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1.0,
    "steps_per_print": 2000,
    "train_batch_size": "auto",
}


def layout_under(arguments, *overrides):
    variables = {}
    parsed = launch.launch_command_parser().parse_args([*map(str, arguments), "train.py"])
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(launch, "_run_torchrun", lambda _: variables.update(os.environ)),
    ):
        launch.launch_command(parsed)
    with mock.patch.dict(os.environ, variables):
        return choose_layout(swinvit.load_recipe("tiny_vit", ["optim.clip=1", *overrides]), torch.device("cpu"))


def with_deepspeed_file(folder, document):
    (folder / "ds.json").write_text(json.dumps(document))
    config = yaml.safe_load((ROOT / "launch" / "zero2.yaml").read_text())
    config["deepspeed_config"] = {"deepspeed_config_file": str(folder / "ds.json")}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return ["--config_file", folder / "config.yaml"]


@pytest.mark.parametrize(("name", "zero"), [("ddp", 0), ("zero1", 1), ("zero2", 2), ("zero3", 3)])
def test_the_shipped_configs(name, zero):
    layout = layout_under(["--config_file", ROOT / "launch" / f"{name}.yaml"], "optim.clip=5")
    assert (layout.zero, layout.precision, layout.offload) == (zero, "fp32", False)


def test_a_deepspeed_config_file_is_honoured(tmp_path, capsys):
    layout = layout_under(with_deepspeed_file(tmp_path, USUAL_STAGE_3))
    assert (layout.zero, layout.precision, layout.offload) == (3, "bf16", True)
    given = backend_for(layout).config(torch.nn.Linear(2, 2))["zero_optimization"]
    assert (given["reduce_bucket_size"], given["overlap_comm"]) == (5e6, True)
    assert "sub_group_size, steps_per_print." in capsys.readouterr().err


def test_settings_that_agree_with_the_recipe_are_accepted(tmp_path):
    agreeing = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 16, "gradient_accumulation_steps": 4}
    agreeing["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}}
    arguments = with_deepspeed_file(tmp_path, USUAL_STAGE_3 | agreeing)
    assert layout_under(arguments, "train.batch_size=64", "train.micro_batch_size=16").zero == 3


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ({"gradient_clipping": 0.3}, "optim.clip"),
        ({"gradient_accumulation_steps": 4}, "train.micro_batch_size"),
        ({"train_batch_size": 7}, "train.batch_size"),
        ({"train_micro_batch_size_per_gpu": 4}, "train.micro_batch_size"),
        ({"optimizer": {"type": "Lamb", "params": {"lr": "auto"}}}, "optim.name"),
        ({"scheduler": {"type": "WarmupLR"}}, "optim.schedule"),
        ({"activation_checkpointing": {"partition_activations": True}}, "parallel.activation_checkpointing"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, "parallel.offload"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}, "parallel.offload"),
        ({"zero_optimization": {"stage": 7}}, "parallel.zero"),
        ({"fp16": {"enabled": True}}, "train.precision"),
        ({"communication_data_type": "fp16"}, "communication_data_type: fp16. swinvit has nothing like it"),
    ],
)
def test_what_a_run_would_not_follow_is_refused_with_the_recipes_key(tmp_path, setting, key):
    with pytest.raises(UserError, match=f"(?s)ds.json.*{key}"):
        layout_under(with_deepspeed_file(tmp_path, USUAL_STAGE_3 | setting))


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["--use_fsdp"], "FSDP.*parallel.zero=3"),
        (["--use_deepspeed", "--gradient_clipping=0.3"], "optim.clip"),
        (["--use_deepspeed", "--gradient_accumulation_steps=4"], "train.micro_batch_size"),
        (["--multi_gpu", "--dynamo_backend=inductor"], "train.compile"),
    ],
)
def test_the_same_on_the_command_line(arguments, key):
    with pytest.raises(UserError, match=key):
        layout_under([*arguments, "--num_processes=2"])
