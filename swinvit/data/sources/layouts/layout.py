"""What is known of a data set from its folder alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from swinvit.data.sources.folders import from_named_files
from swinvit.data.sources.source import Source
from swinvit.data.split_names import TEST, TRAIN, TRAINVAL, VAL, role_of
from swinvit.errors import UserError, nearest

Listing = Iterable[tuple[Path, str]]  # images, with the names of their classes


@dataclass(frozen=True)
class Layout:
    kind: str  # as it is shown to the user
    splits: dict[str, Source]  # by role, or else by their own name. Data without splits has only `train`
    unlabelled: dict[str, Source] = field(default_factory=dict)  # such as a test set whose labels are secret
    metric: str | None = None  # the published one, where that is not top-1
    train_per_class: int | None = None  # where the published protocol draws its training images at random
    vtab: bool = False
    real: Path | None = None  # ReaL's labels
    root: Path | None = None  # where the splits were picked by their names, and other things may lie
    doubt: str | None = None  # why it is not clear which split is which

    @property
    def pool(self) -> Source | None:
        """All that may be trained on."""
        return self.splits.get(TRAINVAL) or self.splits.get(TRAIN)

    @property
    def test(self) -> Source | None:
        """What is scored: the test split, or else the validation split."""
        return self.splits.get(TEST) or self.splits.get(VAL)

    @property
    def val(self) -> Source | None:
        """What chooses hyper-parameters. Its images may be among those of the pool."""
        return self.splits.get(VAL) if TEST in self.splits else None

    def require_clear(self) -> None:
        if self.doubt:
            raise UserError(self.doubt)

    def named(self, split: str, shown: str) -> Source:
        """Returns the split that the user has written after a `#`."""
        known = self.splits | self.unlabelled
        found = known.get(split) or known.get(role_of(split) or "")
        if found is None:
            raise UserError(f"{shown} has no split {split}; write {shown}#<split>. {nearest(split, known)}")
        return found

    def best_for(self, role: str, shown: str) -> Source:
        """Returns the split for training or for validation, where the user has named none."""
        self.require_clear()
        preferred = [TRAIN, TRAINVAL] if role == TRAIN else [VAL, TEST]
        for name in preferred:
            if name in self.splits:
                return self.splits[name]
        if len(self.splits) == 1:
            (only,) = self.splits.values()
            return only
        return self.named(role, shown)


def listed(root: Path, split: str, read: Callable[[], Listing]) -> Source:
    """Returns a split of a published layout, whose lists are read only when it is opened."""
    name = f"{root}#{split}"
    return Source(name, name, listing=lambda: from_named_files(name, list(read())))


def confirmed(source: Source) -> Source:
    return replace(source, is_confirmed=True)
