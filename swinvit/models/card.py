"""What must be known of a set of weights, besides the tensors, to use them."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from swinvit.files import digest
from swinvit.models.catalog import FAMILIES, family_of
from swinvit.models.encoder import EncoderConfig
from swinvit.recipe.preprocessing import Preprocessing


@dataclass(frozen=True)
class Card:
    config: EncoderConfig
    preprocessing: Preprocessing
    classes: list[str] | None = None  # in the head's order
    origin: dict[str, Any] = field(default_factory=dict)  # checkpoint, step, data, exclusions and compute

    def digest(self) -> str:
        """Of loaded weights and all that decides what they compute. Settings at their defaults are left out."""
        defaults = {each.name: each.default for each in fields(self.config)}
        config = {name: value for name, value in asdict(self.config).items() if value != defaults[name]}
        return digest(self.origin["checksum"], config, self.preprocessing.to_json(), self.classes)

    def to_json(self) -> dict[str, Any]:
        return {"family": family_of(self.config), **asdict(self), "preprocessing": self.preprocessing.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Card":
        config = FAMILIES[stored["family"]][0](**stored["config"])
        settings: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored["preprocessing"].items()}
        return cls(config, Preprocessing(**settings), stored["classes"], stored["origin"])
