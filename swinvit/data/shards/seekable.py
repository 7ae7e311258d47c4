"""Plain, local tars in place of compressed, remote and parquet files, none of which can be read in random order."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swinvit.data.classes import class_list_beside
from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import is_remote, redact, shard_name
from swinvit.data.remote.download import download
from swinvit.data.shards.gunzip import gunzip, is_gzipped
from swinvit.data.shards.parquet import is_parquet, parquet_to_tar
from swinvit.data.shards.streamed import is_streamed, stream_to_tar
from swinvit.data.shards.tar import DamagedShard
from swinvit.disks import writing
from swinvit.files import locked
from swinvit.partials import remove, remove_partials
from swinvit.processes import parallel_map


@dataclass(frozen=True)
class Copy:
    address: str
    path: Path  # in a folder of its own
    fields: Fields = Fields()  # the columns of a parquet file
    is_first: bool = False


def needs_copy(address: str) -> bool:
    return is_remote(address) or is_gzipped(address) or is_streamed(address) or is_parquet(address)


def copies_of(addresses: Sequence[str], folder: Path, fields: Fields) -> list[Copy]:
    """Returns where to copy those addresses that need a copy."""
    copies = []
    for number, address in enumerate(addresses):
        if needs_copy(address):
            path = folder / str(number) / _plain_name(address)
            copies.append(Copy(address, path, fields, is_first=number == 0))
    return copies


def _plain_name(address: str) -> str:
    """A tar's name may be its class, which that of a parquet file never is."""
    return re.sub(r"\.parquet$", "-0.tar", shard_name(address), flags=re.IGNORECASE)


def _fetch(address: str, work: Path, patience_minutes: float) -> Path:
    fetched = work / "fetched"
    if not fetched.exists():
        download(address, work / "fetching", patience_minutes=patience_minutes, resumable=True)
        (work / "fetching").replace(fetched)
    return fetched


def _gunzipped(source: Path, work: Path, shown: str) -> Path:
    try:
        gunzip(source, work / "plain", shown)
    except DamagedShard:
        remove(work)  # the damage may lie in what is kept, and a mended file can have the old stamp
        raise
    return work / "plain"


def _convert(copy: Copy, work: Path, patience_minutes: float) -> None:
    shown = redact(copy.address)
    is_ours = is_remote(copy.address)
    source = _fetch(copy.address, work, patience_minutes) if is_ours else Path(copy.address)
    if is_parquet(source):
        parquet_to_tar(source, copy.path, copy.fields, shown, says_what_is_left_out=copy.is_first)
        return
    if class_list := class_list_beside(copy.address):
        shutil.copyfile(class_list, copy.path.with_name("classes.txt"))
    if is_streamed(source):
        stream_to_tar(source, copy.path, shown)
        return
    if not is_ours or is_gzipped(source):  # the user's own file must never be moved
        source = _gunzipped(source, work, shown)
    source.replace(copy.path)


def make_copy(copy: Copy, patience_minutes: float) -> None:
    """Continues from whatever a killed call left."""
    work = copy.path.with_name(".work")
    with writing(copy.path), locked(copy.path.with_name(".lock")):
        if not copy.path.exists():
            remove_partials(copy.path.parent)
            work.mkdir(exist_ok=True)
            _convert(copy, work, patience_minutes)
        remove(work)


def make_copies(copies: Sequence[Copy], patience_minutes: float) -> None:
    list(parallel_map(lambda copy: make_copy(copy, patience_minutes), copies, "Fetching and converting"))
