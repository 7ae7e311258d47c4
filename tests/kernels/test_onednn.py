import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

from swinvit.kernels.onednn import dense_layers_by_onednn


@pytest.mark.parametrize(
    ("inputs", "outputs", "has_bias", "is_frozen"),
    [(48, 200, True, False), (200, 48, False, False), (97, 97, True, True)],
)
def test_it_gives_the_values_and_gradients_of_float64(inputs, outputs, has_bias, is_frozen):
    torch.manual_seed(0)
    x = torch.randn(31, 18, inputs, requires_grad=True)
    weight = torch.randn(outputs, inputs, requires_grad=not is_frozen)
    bias = torch.randn(outputs, requires_grad=True) if has_bias else None
    d_out = torch.randn(17, 31, outputs).transpose(0, 1)
    trained = [each for each in (x, weight, bias) if each is not None and each.requires_grad]
    with profile() as profiled, dense_layers_by_onednn(x.device):
        got = F.linear(x[:, 1:], weight, bias)
    wanted = F.linear(x[:, 1:].double(), weight.double(), bias.double() if has_bias else None).float()
    assert "mkldnn::_linear_pointwise" in [event.key for event in profiled.key_averages()]
    results = ([out, *torch.autograd.grad(out, trained, d_out)] for out in (got, wanted))
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-5)
