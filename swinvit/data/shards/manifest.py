"""The JSON file that describes an index."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from swinvit.data.dataset import Shard
from swinvit.data.fields import Fields
from swinvit.files import digest, read_json, write_json

VERSION = 2
MANIFEST = "manifest.json"


def is_sound(stored: dict[str, Any]) -> bool:
    """Says whether a manifest's JSON matches the checksum in it."""
    covered = {name: value for name, value in stored.items() if name != "checksum"}
    return stored["checksum"] == digest(covered)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The fields are stored in this order. Those with a default may be missing from an older index."""

    version: int
    fingerprint: str
    samples: int
    skipped: int
    unlabelled: int
    image_bytes: int
    image_field: str | None = None
    label_field: str | None
    caption_field: str | None = None
    unused_fields: list[str] = field(default_factory=list)
    columns: list[str]  # those of strings that the index has
    classes: list[str] | None
    classes_given: bool = False  # by `swinvit index --classes`
    class_list: str | None = None  # otherwise, the digest of the lists beside the shards
    class_counts: list[int]
    shards: list[Shard]  # whose addresses are redacted, or may be relative to the index
    files: dict[str, str]  # the checksum of each of the index's other files

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises ValueError if the manifest fails its checksum."""
        stored = read_json(folder / MANIFEST, VERSION)
        if not is_sound(stored):
            raise ValueError(f"{MANIFEST} fails its checksum")
        values = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        values["shards"] = [Shard(**shard) for shard in stored["shards"]]
        return cls(**values)

    def write(self, folder: Path) -> None:
        stored = vars(self) | {"shards": [asdict(shard) for shard in self.shards]}
        write_json(folder / MANIFEST, stored | {"checksum": digest(stored)})


# These read only what they return, and ignore the checksum, so that `swinvit index` can remake a damaged index.


def fields_of(folder: Path) -> Fields:
    """Returns the fields that an index was made with."""
    stored = read_json(folder / MANIFEST, VERSION)
    return Fields(
        image=stored.get("image_field"),
        label=stored["label_field"],
        caption=stored.get("caption_field"),
        usual_names_only="unused_fields" not in stored,
    )


@dataclass(frozen=True)
class ClassOrigin:
    """Where an index took the names of its classes from."""

    given: list[str] | None  # by `swinvit index --classes`
    lists_digest: str | None  # otherwise, of the lists beside the shards


def class_origin_of(folder: Path) -> ClassOrigin | None:
    """Returns None for an index of version 1, which does not say."""
    stored = read_json(folder / MANIFEST)
    if "classes_given" not in stored:
        return None
    given = stored["classes"] if stored["classes_given"] else None
    return ClassOrigin(given, stored.get("class_list"))


def stored_addresses(folder: Path) -> list[str]:
    return [shard["address"] for shard in read_json(folder / MANIFEST)["shards"]]
