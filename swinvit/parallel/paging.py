"""Building a model that no rank could hold, with the very values that one process would give it.

Every rank runs the same code. A large tensor that has not been used lately is put away: each rank keeps only its own
stretch of the bytes. The next operation that needs it gathers it again.
"""

import gc
import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swinvit.parallel.ranks import Ranks
from swinvit.parallel.summing import all_gather

LARGE_BYTES = 1 << 16
KEPT_WHOLE = 3  # of the large tensors that were used last
_OWN_STRETCH = "swinvit_own_stretch"  # the attribute of a storage that has been put away


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _put_away(storage: UntypedStorage, ranks: Ranks) -> None:
    size = storage.nbytes()
    length = math.ceil(size / ranks.world)
    own = _bytes_of(storage)[ranks.rank * length :][:length]
    vars(storage)[_OWN_STRETCH] = torch.nn.functional.pad(own, (0, length - len(own))), size
    storage.resize_(0)


def bring_back(storage: UntypedStorage, ranks: Ranks) -> None:
    """Makes it whole again if it has been put away. All ranks must call this together."""
    if _OWN_STRETCH not in vars(storage):
        return
    own, size = vars(storage).pop(_OWN_STRETCH)
    whole = torch.empty(ranks.world * len(own), dtype=torch.uint8, device=ranks.device)
    all_gather(whole, own.to(ranks.device))
    storage.resize_(size)
    _bytes_of(storage).copy_(whole[:size])


def _storages_in(values: Any) -> list[UntypedStorage]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_cpu]
    return [tensor.untyped_storage() for tensor in tensors]


class Paging(TorchDispatchMode):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks
        self.whole: list[UntypedStorage] = []
        self.ever_put_away: list[weakref.ref[UntypedStorage]] = []

    def _note_use(self, storage: UntypedStorage) -> None:
        if storage.nbytes() >= LARGE_BYTES and not any(storage is other for other in self.whole):
            self.whole.append(storage)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        used = _storages_in((arguments, options))
        for storage in used:
            bring_back(storage, self.ranks)
        result = operator(*arguments, **options or {})
        used += _storages_in(result)
        for storage in used:
            self._note_use(storage)
        idle = [storage for storage in self.whole if not any(storage is other for other in used)]
        for storage in idle[: max(0, len(self.whole) - KEPT_WHOLE)]:
            self.whole = [other for other in self.whole if other is not storage]
            if storage.resizable():  # otherwise its memory is a file's or NumPy's
                _put_away(storage, self.ranks)
                self.ever_put_away.append(weakref.ref(storage))
        return result

    def bring_back_all_but(self, weights: Iterable[Tensor]) -> None:
        """Afterwards, for the buffers and whatever else the model has kept."""
        self.whole.clear()
        gc.collect()  # so that the same ones are alive on every rank
        staying = {id(weight.untyped_storage()) for weight in weights}
        for reference in self.ever_put_away:
            storage = reference()
            if storage is not None and id(storage) not in staying:
                bring_back(storage, self.ranks)
