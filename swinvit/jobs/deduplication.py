"""`swinvit dedup`: the search from start to end, and the folder that it writes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from swinvit.console import say, warn
from swinvit.data.fields import Fields
from swinvit.data.sampling.exclusions import SCANNED
from swinvit.data.sources.opening import open_dataset
from swinvit.data.sources.understanding import announce
from swinvit.dedup import results
from swinvit.dedup.overruling import JUDGED
from swinvit.dedup.results import EXCLUDE, PAIRS, SUMMARY, UNREADABLE, Comparison
from swinvit.errors import UserError
from swinvit.files import digest, read_json
from swinvit.jobs.dedup_register import REGISTER, Register, gather_test_sets, read_register, without, write_register
from swinvit.outputs import HEX_NAME, Format, Output
from swinvit.partials import atomic
from swinvit.processes import ArrayTask
from swinvit.report.html import has_title
from swinvit.report.pairs import TITLE, write_pairs_page

PAGE = "report.html"
EARLIER = "earlier"  # the folder of exclusion lists that a later search has replaced
LISTS = (SUMMARY, EXCLUDE, PAIRS, UNREADABLE, PAGE)
WORK = (
    f"{results.FINGERPRINTS}/v[0-9]",
    f"{results.MATCHES}/{HEX_NAME}",
    f"{results.MATCHES}/pixels",
    f"{results.MATCHES}/{JUDGED}",
)


def _begins(path: Path, text: str) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(text)) == text.encode()
    return False


def _is_our_json(path: Path, with_key: str) -> bool:
    return _begins(path, '{\n "version"') and with_key in read_json(path)


def _recognise(folder: Path) -> list[str]:
    has_work = any(folder.glob(f"{results.FINGERPRINTS}/v[0-9]/{HEX_NAME}*"))
    is_ours = {
        SUMMARY: _is_our_json(folder / SUMMARY, with_key="threshold"),
        REGISTER: _is_our_json(folder / REGISTER, with_key="within"),
        EXCLUDE: _begins(folder / EXCLUDE, SCANNED),
        PAIRS: _begins(folder / PAIRS, ",".join(results.COLUMNS)),
        PAGE: has_title(folder / PAGE, TITLE),
    }
    if not (has_work or is_ours[SUMMARY]):
        return []
    names = [name for name in is_ours if is_ours[name]]
    return [*names, UNREADABLE, *DEDUP.reserved]


DEDUP = Format("dedup result", (*LISTS, REGISTER), (*WORK, f"{EARLIER}/exclude-{HEX_NAME}.txt"), _recognise)


def _earlier_place(out: Path) -> Path:
    """Returns where to keep the present list. Its samples name it, since its header does not matter to a run."""
    lines = (out / EXCLUDE).read_bytes().splitlines(keepends=True)
    samples = b"".join(line for line in lines if not line.startswith(b"#"))
    return out / EARLIER / f"exclude-{digest(samples)}.txt"


def _keep_earlier_list(out: Path) -> Path | None:
    """Copies the present list, if any, since a run can only continue with the samples that it began with."""
    with suppress(FileNotFoundError):
        path = _earlier_place(out)
        with atomic(path) as partial:
            partial.write_bytes((out / EXCLUDE).read_bytes())
        return path
    return None


def _drop_repeated_list(out: Path) -> None:
    _earlier_place(out).unlink(missing_ok=True)
    with suppress(OSError):
        (out / EARLIER).rmdir()  # if it is empty


def deduplicate(
    data: str,
    fields: Fields,
    specs: Sequence[str],
    within: bool,
    dropped: Sequence[str],
    out: Path,
    task: ArrayTask | None = None,
) -> dict[str, Any] | None:
    """Returns the summary. An array's `task` only does its share of the search, and returns None."""
    output = Output(out, DEDUP)
    corpus = open_dataset(data, fields=fields)
    register = without(read_register(out), dropped)
    requests, tests = gather_test_sets(register, specs, corpus, out)
    within = within or register.within
    if not (tests or within):
        raise UserError("There is nothing to compare with. Pass --against <test set>, or --within.")

    announce(corpus, "Searching")
    for name, (dataset, rows) in tests.items():
        title = f"Looking for copies of {name}"
        announce(dataset, title if len(rows) == len(dataset) else f"{title}, {len(rows):,} of")
    output.reserve()
    with output.replacing(REGISTER) as new:
        write_register(new, Register(requests, within))
    earlier = _keep_earlier_list(out)
    output.delete(*LISTS)  # so that an unfinished scan cannot be taken for an earlier, finished one
    comparison = Comparison(corpus, tests, within, out)
    if task:
        comparison.do_share(task)
        return None

    output.clear_litter()
    findings = comparison.finish()
    with output.replacing(*LISTS) as new:
        results.write_lists(findings, new)
        write_pairs_page(findings, new / PAGE)
    output.clear_litter()
    _drop_repeated_list(out)
    if earlier and earlier.exists():
        say(f"The list has changed. A run that began with the one before continues with data.exclude={earlier}")
    if findings.unreadable:
        warn(
            f"{len(findings.unreadable)} images could not be decoded and were not compared, so no run is clean "
            f"against a test set that has one. See {out / UNREADABLE}."
        )
    return dict(findings.summary)
