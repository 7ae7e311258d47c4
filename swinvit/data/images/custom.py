"""The user's own augmentation, which comes after the crop and the flip, and before all others."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from swinvit.data.images.draws import Draws
from swinvit.data.randomness import key
from swinvit.errors import UserError
from swinvit.recipe.schema import Augment
from swinvit.user_code import load_code


class CustomAugmentation:
    def __init__(self, reference: str, function: Callable[[Tensor, Draws], Tensor]) -> None:
        self.reference = reference
        self.function = function

    @classmethod
    def of(cls, augment: Augment) -> "CustomAugmentation | None":
        """A class is made with the arguments. A function is given them at every call."""
        if augment.custom is None:
            return None
        code = load_code(augment.custom)
        if inspect.isclass(code.value):
            function = code.call("augment.arguments", **augment.arguments)
        else:
            function = partial(code.value, **augment.arguments)
        try:
            inspect.signature(function).bind("pixels", "random")
        except (TypeError, ValueError) as error:
            raise UserError(f"{augment.custom} must take (pixels, random) and augment.arguments: {error}.") from None
        return cls(augment.custom, function)

    def __call__(self, pixels: Tensor, random: Draws) -> Tensor:
        # Code that uses torch's own generator then at least repeats on the same layout.
        seed = key(random.seed or 0, f"augmentation from {random.positions.start}", random.step)
        with torch.random.fork_rng([pixels.device] if pixels.is_cuda else []):
            torch.manual_seed(seed)
            result = self.function(pixels.clone(), random)
        if not isinstance(result, Tensor) or (result.dtype, result.shape) != (pixels.dtype, pixels.shape):
            found = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise UserError(f"{self.reference} returned {found}. Return uint8 pixels of shape {list(pixels.shape)}.")
        return result.contiguous()
