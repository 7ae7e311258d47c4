"""What must be known of a set of weights, besides the tensors, to use them."""

from dataclasses import dataclass, field, fields
from typing import Any

from swinvit.data.images.preprocessing import Preprocessing
from swinvit.files import digest
from swinvit.models.config import EncoderConfig
from swinvit.runs.provenance import Origin


@dataclass(frozen=True)
class Card:
    config: EncoderConfig
    preprocessing: Preprocessing
    classes: list[str] | None = None  # in the head's order
    origin: Origin = field(default_factory=Origin)

    def digest(self) -> str:
        """Of loaded weights and all that decides what they compute. Settings at their defaults are left out."""
        defaults = {each.name: each.default for each in fields(self.config)}
        settings = {name: value for name, value in self.config.to_json().items() if value != defaults[name]}
        return digest(self.origin.checksum, settings, self.preprocessing.to_json(), self.classes)

    def to_json(self) -> dict[str, Any]:
        return {
            "family": self.config.family,
            "config": self.config.to_json(),
            "preprocessing": self.preprocessing.to_json(),
            "classes": self.classes,
            "origin": self.origin.to_json(),
        }
