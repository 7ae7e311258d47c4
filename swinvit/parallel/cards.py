"""What NVIDIA's data sheets say of its GPUs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    tflops: float  # dense, in bf16
    memory_gb: float
    memory_gb_s: float
    link_gb_s: float  # to the other GPUs of its node, in one direction


PCIE_4, PCIE_5 = 32, 64
# The first name whose words are all in a GPU's name counts.
GPUS = {
    "H100 PCIe": Gpu(756, 80, 2000, PCIE_5),
    "H100 NVL": Gpu(835, 94, 3900, PCIE_5),
    "H200 NVL": Gpu(835, 141, 4800, PCIE_5),
    "H100": Gpu(989, 80, 3350, 450),
    "H200": Gpu(989, 141, 4800, 450),
    "B200": Gpu(2250, 180, 8000, 900),
    "A100 80GB": Gpu(312, 80, 2039, 300),
    "A100": Gpu(312, 40, 1555, 300),
    "L40S": Gpu(362, 48, 864, PCIE_4),
    "A40": Gpu(150, 48, 696, PCIE_4),
}


def _words(name: str) -> set[str]:
    return set(name.upper().replace("-", " ").replace("_", " ").split())


def gpu_named(name: str) -> Gpu | None:
    """Given a name such as `h100` or `NVIDIA A100-SXM4-80GB`."""
    return next((gpu for known, gpu in GPUS.items() if _words(known) <= _words(name)), None)


def peak_tflops(name: str) -> float | None:
    gpu = gpu_named(name)
    return gpu.tflops if gpu else None
