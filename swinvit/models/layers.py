"""The parts that ViT, Swin and the text decoder share. Attribute names are timm's."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INIT_STD = 0.02  # of normally distributed initial weights, as in timm
TRUNCATED_STD = 0.8796  # of a standard normal that is cut off at two deviations
GPU_ROW_MULTIPLE = 64  # of a padded head


class Region(nn.Module):
    """A part of a model that is compiled as one graph, and whose weights ZeRO-3 gathers together."""


class LayerNorm(nn.LayerNorm):
    """In the weights' precision, as a GPU's autocast has it. A CPU's would sum the weights' gradients in bf16."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class RMSNorm(nn.RMSNorm):
    """Zhang and Sennrich (2019), in the weights' precision."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


NORMS: dict[str, Callable[[int, float], LayerNorm | RMSNorm]] = {"layer": LayerNorm, "rms": RMSNorm}


def autocast_off(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def last_of(outputs: Iterable[Tensor]) -> Tensor:
    """Keeps none of the others."""
    return deque(outputs, maxlen=1)[0]


class Mlp(nn.Module):
    def __init__(self, dim: int, ratio: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dim, int(dim * ratio))
        self.fc2 = nn.Linear(int(dim * ratio), dim)
        self.drop = nn.Dropout(dropout)
        self.kernel: Callable[..., Tensor] | None = None  # set from outside, where it has been checked

    def forward(self, x: Tensor, with_bias: bool = True) -> Tensor:
        """Without `with_bias`, the caller adds the last layer's bias."""
        if self.kernel is not None:
            return self.kernel(x, self.fc1.weight, self.fc1.bias, self.fc2.weight, self.fc2.bias if with_bias else None)
        hidden = self.drop(F.gelu(self.fc1(x)))
        return self.drop(self.fc2(hidden) if with_bias else F.linear(hidden, self.fc2.weight))


class GatedMlp(nn.Module):
    """SwiGLU (Shazeer, 2020). The first half of `fc1` gives the gates."""

    def __init__(self, dim: int, ratio: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dim, 2 * int(dim * ratio))
        self.fc2 = nn.Linear(int(dim * ratio), dim)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        gates, values = self.fc1(x).chunk(2, dim=-1)
        return self.drop(self.fc2(self.drop(F.silu(gates) * values)))


class LayerScale(nn.Module):
    def __init__(self, dim: int, value: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((dim,), value))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class DropPath(NamedTuple):
    """Drop-path for one residual branch: a factor for each sample, or for each of the only `samples` that take it."""

    factors: Tensor
    samples: Tensor | None = None


DropPaths = tuple[DropPath | None, DropPath | None]


def residual(x: Tensor, branch: Callable[[Tensor], Tensor], path: DropPath | None, first_only: bool = False) -> Tensor:
    """x + branch(x), in x's precision. With `first_only` the branch returns just the first token, and so does this."""
    change = branch(x if path is None or path.samples is None else x.index_select(0, path.samples))
    x = x[:, :1] if first_only else x
    if path is None:
        return x + change.to(x.dtype)
    factors = path.factors.view(-1, *[1] * (x.ndim - 1))
    if path.samples is None:
        return torch.addcmul(x, change, factors).to(x.dtype)
    return x.index_add(0, path.samples, (change * factors).to(x.dtype))


class Block(Region):
    """A pre-norm Transformer block around any attention."""

    def __init__(
        self,
        dim: int,
        attn: nn.Module,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        eps: float = 1e-6,
        layer_scale: float | None = None,
        *,
        norm: str = "layer",
        gated_mlp: bool = False,
    ) -> None:
        super().__init__()
        self.norm1 = NORMS[norm](dim, eps)
        self.attn = attn
        self.norm2 = NORMS[norm](dim, eps)
        self.mlp = (GatedMlp if gated_mlp else Mlp)(dim, mlp_ratio, dropout)
        self.ls1 = LayerScale(dim, layer_scale) if layer_scale else nn.Identity()
        self.ls2 = LayerScale(dim, layer_scale) if layer_scale else nn.Identity()
        self.kernel: Callable[..., Tensor] | None = None  # set from outside, where it has been checked

    def forward(self, x: Tensor, paths: DropPaths = (None, None), **options: Any) -> Tensor:
        """`options` go to the attention."""
        first_only = options.get("first_only", False)
        takes_all = all(path is None or path.samples is None for path in paths)
        if self.kernel is not None and takes_all and not options:
            factors = [None if path is None else path.factors for path in paths]
            return self.kernel(x, self, *factors)
        x = residual(x, lambda x: self.ls1(self.attn(self.norm1(x), **options)), paths[0], first_only)
        return residual(x, lambda x: self.ls2(self.mlp(self.norm2(x))), paths[1])


class PostNormBlock(Block):
    """Each norm follows its layer, within the branch (Liu et al., 2022)."""

    def forward(self, x: Tensor, paths: DropPaths = (None, None), **options: Any) -> Tensor:
        x = residual(x, lambda x: self.norm1(self.attn(x, **options)), paths[0])
        return residual(x, lambda x: self.norm2(self.mlp(x)), paths[1])


class PatchProjection(nn.Conv2d):
    """A convolution whose stride is its kernel, run as the matrix product that it is. Returns [B, H, W, dim]."""

    def __init__(self, patch: int, dim: int) -> None:
        super().__init__(3, dim, patch, stride=patch)

    def forward(self, images: Tensor) -> Tensor:
        patch = self.kernel_size[0]
        if images.shape[2] % patch or images.shape[3] % patch:
            images = F.pad(images, (0, -images.shape[3] % patch, 0, -images.shape[2] % patch))
        cut = images.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))  # [B, 3, H, patch, W, patch]
        return F.linear(cut.permute(0, 2, 4, 1, 3, 5).flatten(3), self.weight.flatten(1), self.bias)


class PatchEmbedding(nn.Module):
    """It is no Region, since ZeRO-3 would then need the gradient of the images."""

    def __init__(self, patch: int, dim: int, norm: nn.Module | None = None) -> None:
        super().__init__()
        self.proj = PatchProjection(patch, dim)
        self.norm = norm or nn.Identity()

    def forward(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return self.norm(self.proj(images)).to(dtype)


class Head(nn.Linear):
    """The classifier. Tensor cores slow down on a width such as 21,843, so the product is padded on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        return self.padded(x) if x.is_cuda and self.out_features % 8 else super().forward(x)

    def padded(self, x: Tensor) -> Tensor:
        extra = -self.out_features % GPU_ROW_MULTIPLE
        weight = F.pad(self.weight, (0, 0, 0, extra))
        bias = F.pad(self.bias, (0, extra))
        return F.linear(x, weight, bias)[..., : self.out_features]


def _lecun_normal(weight: Tensor) -> None:
    """Flax's default, which is cut off at two deviations and then has a variance of one over the inputs."""
    std = weight[0].numel() ** -0.5 / TRUNCATED_STD
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


def init_dense_layers(model: nn.Module, scheme: str) -> None:
    for name, layer in model.named_modules():
        is_left_to_flax = isinstance(layer, PatchProjection) or name == "pre_logits.fc"
        if scheme == "big_vision" and is_left_to_flax:
            _lecun_normal(layer.weight)
        elif not isinstance(layer, nn.Linear):
            continue
        elif scheme == "normal":
            nn.init.normal_(layer.weight, std=INIT_STD)
        else:
            is_fused = name.endswith("kv")  # it stands for two or three square matrices
            for matrix in layer.weight.data.split(layer.in_features if is_fused else layer.out_features):
                nn.init.xavier_uniform_(matrix)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
