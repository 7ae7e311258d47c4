import pytest
from helpers import call

from swinvit.errors import UserError
from swinvit.jobs.estimates import IMAGES_PER_CORE, Cluster, network_seconds
from swinvit.parallel.backend import ModelSize
from swinvit.parallel.layout import Layout

IMAGENET_21K = ["--samples", 14_000_000, "--classes", 21_841]


def plan(recipe, *more):
    return call("plan", recipe, *IMAGENET_21K, *more, "--json")


def own(recipe, *more):
    return plan(recipe, *more)["estimated_for_this_recipe"]


def test_the_flagship_on_real_data(shapes):
    settings = ["vit_l16_21k", f"data.train={shapes}/packed", "data.exclude=none", "train.batch_size=120"]
    alone = call("plan", *settings, "--gpus=1", "--json")
    assert (alone["steps"], alone["parameters"]) == (90, 304_326_632 - 995 * 1025)
    assert alone["training_flop"] == pytest.approx(6 * 61.6e9 * 120 * 90, rel=0.01)
    assert alone["estimated_for_this_recipe"]["micro_batch_size"] == 120
    assert alone["recommended"]["activation_checkpointing"] == 0
    crowded = call("plan", *settings, "--gpus=32", "--json")
    assert "too few to hide communication" in crowded["warnings"][0]


def test_stated_counts_stand_in_for_the_data():
    stated = plan("vit_l16_21k", "data.holdout=0")
    assert stated["steps"] == 90 * (14_000_000 // 4096)
    assert stated["parameters"] == 304_326_632 + 20_841 * 1025
    assert stated["estimated_hours"] == pytest.approx(stated["steps"] * 4096 / stated["estimated_images_per_s"] / 3600)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "state --samples and --classes"),
        (["--samples", 1_000_000], "both --samples and --classes"),
        (["--samples", 10, "--classes", 2], "do not fill a batch"),
        ([*IMAGENET_21K, "--gpu", "H101"], "give --gpu-gb and run.peak_tflops. Did you mean H100"),
    ],
)
def test_what_is_missing_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        call("plan", "vit_b16_21k", *arguments)


@pytest.mark.parametrize(("gpu", "memory"), [("a100", 40), ("NVIDIA A100-SXM4-80GB", 80), ("H100", 80), ("H200", 141)])
def test_a_gpus_memory_comes_from_its_name(gpu, memory):
    assert plan("vit_s16_1k", "--gpu", gpu)["assumed"]["gpu_gb"] == memory


def test_too_few_cores_set_the_pace():
    starved = plan("swin_t_21k", "--gpu=H100", "--gpus=8", "--cores=4")
    assert starved["estimated_images_per_s"] == pytest.approx(8 * 3 * IMAGES_PER_CORE)
    assert "wait for the loader" in starved["warnings"][0]
    fed = own("swin_t_21k", "--gpu=H100", "--gpus=8", "--cores", starved["estimated_cores_per_gpu"])
    assert fed["waiting_for_data_s"] == 0


def test_a_cheap_stage_waits_for_the_loader_unless_it_has_repeats():
    def with_repeats(count):
        stages = f"ramp.stages=[{{until: 0.5, image_size: 96, repeats: {count}}}]"
        return own("vit_b16_21k", stages, "--gpu=H100", "--gpus=8", "--cores=24")

    full_size = own("vit_b16_21k", "--gpu=H100", "--gpus=8", "--cores=24")
    assert with_repeats(1)["waiting_for_data_s"] > with_repeats(2)["waiting_for_data_s"] > 0
    assert full_size["waiting_for_data_s"] == with_repeats(8)["waiting_for_data_s"] == 0
    assert with_repeats(1)["cores_needed"] > 4 * full_size["cores_needed"]


def test_the_host_memory_that_repeats_take():
    stages = "ramp.stages=[{until: 0.4, image_size: 96, repeats: 2}]"
    facts = plan("vit_b16_21k", stages, "train.batch_size=4096", "--gpus=8")
    assert facts["host_gb_for_repeats"] == pytest.approx(1.81, abs=0.01)  # 128 steps of 512 images of 27 kB
    assert plan("vit_b16_21k")["host_gb_for_repeats"] is None


def test_latency_and_muon_cost_time():
    usual = own("vit_b16_21k", "--gpus=256")["step_s"]
    assert own("vit_b16_21k", "--gpus=256", "--latency-us=200")["step_s"] > 1.2 * usual
    assert own("vit_b16_21k", "--gpus=256", "optim.name=muon")["step_s"] > 1.02 * usual


def test_muons_results_cross_the_network_once_in_bf16():
    cluster, parameters = Cluster(gpus=4, gpus_per_node=1, network_gb_s=25, latency_us=0), 302_000_000
    sizes = [ModelSize(parameters, 0, 0, muon=matrices) for matrices in (0, parameters)]
    adamw, muon = (network_seconds(size, 1.0, Layout(0, False, "bf16", True), cluster) for size in sizes)
    assert muon - adamw == pytest.approx(2 * parameters * 3 / 4 / 25e9)


def test_the_hours_are_also_given_for_the_recommended_layout():
    slowed = plan("vit_l16_21k", "parallel.activation_checkpointing=true")
    assert slowed["recommended"]["activation_checkpointing"] == 0
    assert slowed["estimated_hours_as_recommended"] < 0.8 * slowed["estimated_hours"]


@pytest.mark.parametrize("gpus", [8, 32, 128, 512])
def test_the_flagships_own_layout_is_the_recommended_one(gpus):
    flagship = plan("vit_l16_21k", "--gpus", gpus)
    assert flagship["recommended"] == flagship["estimated_for_this_recipe"] and flagship["recommended"]["zero"] == 1


def test_sharding_within_nodes_is_recommended_where_only_stage_3_fits_and_the_network_is_slow():
    best = plan("vit_bigg14_21k", "--gpus=64", "--gpu-gb=12", "--network-gb-s=2")["recommended"]
    assert (best["zero"], best["within_nodes"]) == (3, True)
