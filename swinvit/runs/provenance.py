"""Where a set of weights comes from. It is stored with them, and with every result that they give."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class CleanAgainst(BaseModel):
    """A test set of which the training data holds no copy."""

    model_config = ConfigDict(frozen=True)

    name: str
    fingerprint: str
    images: int
    whole: bool  # whether these are all of that data set's images
    contents: str | None = None  # a record without it proves nothing


class Origin(BaseModel):
    """Published weights have only the fields that opening them fills in."""

    model_config = ConfigDict(frozen=True)

    # Filled in when the weights are opened.
    weights: str | None = None
    checksum: str | None = None
    ema: bool = False

    # Written by the run.
    run: str | None = None
    step: int | None = None
    seed: int | None = None
    flop: int = 0  # of all its training that is known, with that of its initial weights and its teacher
    is_flop_whole: bool | None = None
    data: str | None = None
    data_fingerprint: str | None = None
    data_contents: str | None = None
    samples: int | None = None
    exclusion_list: str | list[str] | None = None
    exclusion_digest: str | None = None
    excluded: int = 0
    clean_against: list[CleanAgainst] = []
    learned_from: list[str] = []  # its initial weights and its teacher, and theirs
    other_data: bool = False  # whether they began as weights that had seen other data

    @property
    def total_flop(self) -> int | None:
        """None where the cost of the weights, or of any that they have learned from, is unknown."""
        is_whole = not self.other_data if self.is_flop_whole is None else self.is_flop_whole
        return self.flop if is_whole and self.flop else None

    def updated(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)
