"""A stand-in for `cuda:0` on a machine that has none. It changes torch for good, so it needs a process of its own.

Tensors on the host stay real. Those on the device are torch's fake tensors, which have a shape, a type and a device
but no values, and which follow CUDA's rules for autocast and for mixing devices. Reading one back gives zeros.
It shows nothing of values, speed, memory, streams, Inductor, Triton's kernels, NCCL or DeepSpeed.
"""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

# Autograd's C++ asks torch how many GPUs there are, and the driver whether one is in use. This library answers both,
# if it is loaded before torch.
DRIVER = """
int gpus;
namespace c10::cuda { signed char device_count() noexcept { return gpus; } }
extern "C" int cuDevicePrimaryCtxGetState(int, unsigned*, int* in_use) { *in_use = 1; return 0; }
"""
with tempfile.NamedTemporaryFile() as library:
    build = ["g++", "-xc++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library.name, "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    driver = ctypes.CDLL(library.name, ctypes.RTLD_GLOBAL)

import torch
import triton
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(name="fake H100", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)
aten = torch.ops.aten


class ReadBack(AssertionError):
    pass


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fakes, self.may_read = FakeTensorMode(allow_non_fake_inputs=True), True
        self.operations = self.uploads = 0

    @contextmanager
    def forbidding_reads(self):
        self.may_read = False
        try:
            yield
        finally:
            self.may_read = True

    def _read(self, operator, value):
        if not self.may_read:
            raise ReadBack(f"{operator} makes the host wait for the device")
        return value

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        target = torch.device(options["device"]).type if options.get("device") else None
        if target != "cuda" and not any(isinstance(each, FakeTensor) for each in tree_leaves((arguments, options))):
            return operator(*arguments, **options)
        self.operations += operator is not torch.ops.prim.device.default  # which only asks where a tensor is
        if operator is aten._to_copy.default and not isinstance(arguments[0], FakeTensor):
            self.uploads += 1
            if not options.get("non_blocking"):
                self._read(operator, None)
            arguments = (self.fakes.from_tensor(arguments[0]),)
        if operator is aten._local_scalar_dense.default:
            return self._read(operator, torch.zeros((), dtype=arguments[0].dtype).item())
        if operator is aten._to_copy.default and target in ("cpu", "meta"):
            zeros = torch.zeros(arguments[0].shape, dtype=options.get("dtype") or arguments[0].dtype, device=target)
            return zeros if target == "meta" else self._read(operator, zeros)
        if operator is aten.copy_.default and not isinstance(arguments[0], FakeTensor):
            return self._read(operator, arguments[0])
        if operator is aten._fused_sgd_.default:  # which has no fake version
            return _launch(operator, *tree_leaves((arguments, options)))
        with self.fakes:
            return operator(*arguments, **options)


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    """torch would ask the driver which kernel to take."""
    q, k, v = (part.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled() else part for part in (q, k, v))
    return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, scale=scale)[0]


def _launch(kernel, *arguments, **options):
    assert all(each.is_cuda for each in arguments if isinstance(each, torch.Tensor)), f"{kernel} got a host tensor"


def _move(module, device):
    """A real weight cannot become a fake one in place, as `Module.to` has it."""
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            if weight.device != device:
                setattr(part, name, torch.nn.Parameter(weight.detach().to(device), weight.requires_grad))
        for name, buffer in part.named_buffers(recurse=False):
            setattr(part, name, buffer.to(device))
    return module


def install():
    """Returns the mode, which must be entered."""
    torch._C._ensureCUDADeviceGuardSet()  # switching devices does nothing; this works only while there are none
    ctypes.c_int.in_dll(driver, "gpus").value = 8  # as many as that guard claims
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device=GPU) would bypass the mode
    torch.autograd.set_multithreading_enabled(False)
    answers = {
        "torch.cuda._lazy_init": None,
        "torch.cuda.is_available": False,  # or libraries would start the driver
        "torch.cuda.is_bf16_supported": True,
        "torch.cuda.amp.common.amp_definitely_not_available": False,
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.mem_get_info": (H100.total_memory, H100.total_memory),
        "torch.cuda.max_memory_allocated": 0,
        "torch.accelerator.current_accelerator": None,
    }
    for name, answer in answers.items():
        mock.patch(name, lambda *_, answer=answer, **__: answer).start()
    for name in ("Stream", "current_stream", "CUDAGraph", "graph_pool_handle", "synchronize", "cudart", "check_error"):
        mock.patch.object(torch.cuda, name, mock.Mock()).start()
    for name in ("stream", "graph"):
        mock.patch.object(torch.cuda, name, lambda *_, **__: nullcontext()).start()
    replacements = {
        "torch.compile": lambda function, **_: function,
        "torch.nn.functional.scaled_dot_product_attention": _attention,
        "torch.nn.Module.to": _move,
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch.Tensor.record_stream": lambda tensor, stream: None,
        "accelerate.state.PartialState.default_device": GPU,
    }
    for name, replacement in replacements.items():
        mock.patch(name, replacement).start()
    mock.patch.object(FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist()).start()
    mock.patch.object(FakeTensor, "data_ptr", lambda tensor: 0).start()
    gpu = FakeGpu()

    def counted_launch(*arguments, **options):
        gpu.operations += 1
        _launch(*arguments, **options)

    mock.patch.object(triton.JITFunction, "run", counted_launch).start()
    return gpu
