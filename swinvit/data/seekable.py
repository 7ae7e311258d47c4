"""Plain, local copies of gzipped and remote tars. A global shuffle reads in random order, which neither allows."""

from pathlib import Path

from swinvit.data.addresses import is_remote, redact
from swinvit.data.download import download
from swinvit.data.gunzip import gunzip, is_gzipped
from swinvit.data.tar import DamagedShard
from swinvit.disks import writing
from swinvit.files import locked
from swinvit.partials import remove, remove_partials


def needs_copy(address: str) -> bool:
    return is_remote(address) or is_gzipped(address)


def _fetch(address: str, work: Path, patience_minutes: float) -> Path:
    fetched = work / "fetched"
    if not fetched.exists():
        download(address, work / "fetching", patience_minutes=patience_minutes, resumable=True)
        (work / "fetching").replace(fetched)
    return fetched


def make_copy(address: str, copy: Path, patience_minutes: float) -> None:
    """Continues from whatever a killed call left. The folder of `copy` is this function's own."""
    work = copy.with_name(".work")
    with writing(copy), locked(copy.with_name(".lock")):
        if not copy.exists():
            remove_partials(copy.parent)
            work.mkdir(exist_ok=True)
            source = _fetch(address, work, patience_minutes) if is_remote(address) else Path(address)
            if not is_remote(address) or is_gzipped(source):  # the user's own file must never be moved
                try:
                    gunzip(source, work / "plain", redact(address))
                except DamagedShard:
                    remove(work)  # the damage may lie in what is kept, and a mended file can have the old stamp
                    raise
                source = work / "plain"
            source.replace(copy)
        remove(work)
