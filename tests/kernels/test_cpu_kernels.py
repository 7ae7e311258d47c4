"""The CPU's attention and GELU against PyTorch's own, in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from swinvit.kernels.cpu_attention import window_attention
from swinvit.kernels.cpu_mlp import _Gelu
from swinvit.kernels.cpu_threads import in_threads
from swinvit.models.attention import Attention
from swinvit.models.swin import WindowAttention
from swinvit.models.swin_v2 import CosineAttention

pytestmark = pytest.mark.xdist_group("cpu kernels")


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def assert_agrees(layer, shape, gain=1.0):
    torch.manual_seed(0)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    reference = copy.deepcopy(layer).double()
    layer.kernel = window_attention
    x, d_out = torch.randn(2, *shape)
    results = []
    for each, dtype in ((layer, torch.float32), (reference, torch.float64)):
        inputs = (gain * x).to(dtype).requires_grad_()
        out = each(inputs)
        results.append([out, *torch.autograd.grad(out, [inputs, *each.parameters()], d_out.to(dtype))])
    for got, wanted in zip(*results):
        assert (got - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5


@settings(max_examples=30)
@given(st.integers(1, 5), st.integers(1, 15), st.integers(1, 15), st.integers(1, 7), st.booleans(), st.integers(1, 40))
def test_any_map_window_and_head(images, height, width, window, shifted, head_dim):
    assert_agrees(WindowAttention(2 * head_dim, 2, window, shifted), (images, height, width, 2 * head_dim))


@pytest.mark.parametrize(("images", "tokens", "gain"), [(4, 16, 1), (2, 197, 1), (3, 17, 10), (0, 5, 1)])
def test_global_attention_also_with_huge_logits_or_no_images(images, tokens, gain):
    assert_agrees(Attention(96, 3), (images, tokens, 96), gain)


def test_swin_v2():
    assert_agrees(CosineAttention(48, 2, 4, True, reference_window=4), (3, 8, 12, 48))


def test_a_nan_reaches_the_result_of_its_image_alone():
    qkv = torch.randn(3, 1, 5, 24)
    qkv[1, 0, 2, 8] = torch.nan  # in a key
    out, _ = window_attention(qkv, torch.zeros(24), None, 1, (1, 5), (0, 0), 1.0)
    assert out[1].isnan().all() and out[[0, 2]].isfinite().all()


def test_gelu_and_its_slope_everywhere():
    extremes = torch.tensor([0.0, -0.0, 1e-30, 1e4, -1e4, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 37 * 1000 - len(extremes)), extremes]).view(-1, 37).requires_grad_()
    d_out = torch.randn(37, 1000).T
    results = []
    for out in (_Gelu.apply(x), F.gelu(x.double()).float()):
        results.append([out, *torch.autograd.grad(out, x, d_out)])
    torch.testing.assert_close(*results, atol=2e-6, rtol=1e-6, equal_nan=True)


def test_other_precisions_are_refused():
    with pytest.raises(AssertionError):
        _Gelu.apply(torch.zeros(2, 16, dtype=torch.float64))


def test_an_error_on_any_thread_is_raised():
    def work(share, _first, _stop):
        if share == 2:
            raise MemoryError

    with pytest.raises(MemoryError):
        in_threads(work, 10)
