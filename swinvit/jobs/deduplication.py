"""`swinvit dedup`: its folder, and the test sets that accumulate there."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from swinvit.console import say, warn
from swinvit.data.dataset import Dataset
from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import REDACTED, describe, is_remote
from swinvit.data.sampling.exclusions import SCANNED, SUMMARY_VERSION
from swinvit.data.shards.contents import version_of
from swinvit.data.sources.layouts.asking import FIELDS, explicit_parts, joined_parts
from swinvit.data.sources.opening import open_dataset
from swinvit.data.sources.understanding import announce
from swinvit.dedup import results
from swinvit.dedup.overruling import JUDGED, OVERRULED
from swinvit.dedup.results import EXCLUDE, PAIRS, SUMMARY, UNREADABLE, WITHIN, Comparison, TestSets
from swinvit.errors import UserError, nearest
from swinvit.files import digest, read_json, write_json
from swinvit.outputs import HEX_NAME, Format, Output
from swinvit.partials import atomic
from swinvit.processes import ArrayTask
from swinvit.report.html import has_title
from swinvit.report.pairs import TITLE, write_pairs_page
from swinvit.transfer.guarding import guarded_in
from swinvit.transfer.tasks import names_and_addresses

VERSION = 1
PAGE, REGISTER, EARLIER = "report.html", "test_sets.json", "earlier"
LISTS = (SUMMARY, EXCLUDE, PAIRS, UNREADABLE, PAGE)
WORK = (
    f"{results.FINGERPRINTS}/v[0-9]",
    f"{results.MATCHES}/{HEX_NAME}",
    f"{results.MATCHES}/pixels",
    f"{results.MATCHES}/{JUDGED}",
)
DROP_WITHIN = "within"


def _begins(path: Path, text: str) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(text)) == text.encode()
    return False


def _recognise(folder: Path) -> list[str]:
    has_work = any(folder.glob(f"{results.FINGERPRINTS}/v[0-9]/{HEX_NAME}*"))
    is_ours = {
        SUMMARY: _begins(folder / SUMMARY, '{\n "version"') and "threshold" in read_json(folder / SUMMARY),
        REGISTER: _begins(folder / REGISTER, '{\n "version"') and "within" in read_json(folder / REGISTER),
        EXCLUDE: _begins(folder / EXCLUDE, SCANNED),
        PAIRS: _begins(folder / PAIRS, ",".join(results.COLUMNS)),
        PAGE: has_title(folder / PAGE, TITLE),
    }
    names = [name for name in is_ours if is_ours[name]]
    return [*names, UNREADABLE, *DEDUP.reserved] if has_work or SUMMARY in names else []


DEDUP = Format("dedup result", (*LISTS, REGISTER), (*WORK, f"{EARLIER}/exclude-{HEX_NAME}.txt"), _recognise)


@dataclass(frozen=True)
class Request:
    """A test set or task that the folder guards."""

    name: str
    address: str | None  # without credentials. None where it is not known
    data: str  # the name of its first data set
    version: str  # of that data set, or else its fingerprint


@dataclass(frozen=True)
class Register:
    requests: dict[str, Request]
    within: bool


def _register_from_summary(summary: dict[str, Any]) -> Register:
    """A folder of version 1 has no register. Its summary names each test set, but not the task that one came from."""
    tests, requests = {test["name"]: test for test in summary["test_sets"]}, {}
    for name, test in tests.items():
        if name != WITHIN and not name.endswith(":val"):
            address = None if f"{name}:val" in tests else test["data"]
            requests[name] = Request(name, address, test["data"], test["fingerprint"])
    return Register(requests, WITHIN in tests)


def read_register(out: Path) -> Register:
    if (out / REGISTER).exists():
        stored = read_json(out / REGISTER, VERSION)
        return Register({test["name"]: Request(**test) for test in stored["test_sets"]}, stored["within"])
    if (out / SUMMARY).exists():
        return _register_from_summary(read_json(out / SUMMARY, SUMMARY_VERSION))
    return Register({}, False)


def own_inputs(out: Path) -> list[str]:
    """What a run in that folder reads without being told to."""
    stored = read_json(out / REGISTER, VERSION)["test_sets"] if (out / REGISTER).exists() else []
    addresses = [test["address"] for test in stored if test["address"] and REDACTED not in test["address"]]
    return [str(out / OVERRULED), *addresses]


def _without(register: Register, dropped: Sequence[str]) -> Register:
    known = [*register.requests, *([DROP_WITHIN] if register.within else [])]
    for name in dropped:
        if name not in known:
            warn(f"There is no test set {name} to drop. {nearest(name, known) if known else ''}")
    requests = {name: request for name, request in register.requests.items() if name not in dropped}
    return Register(requests, register.within and DROP_WITHIN not in dropped)


def _from_anywhere(address: str) -> str:
    if splits := explicit_parts(address):
        return joined_parts({name: part if name in FIELDS else _from_anywhere(part) for name, part in splits.items()})
    parts = address.split("::")
    is_path = [not (is_remote(part) or part == "download" or part.startswith("$")) for part in parts]
    return "::".join(os.path.abspath(os.path.expanduser(p)) if path else describe(p) for p, path in zip(parts, is_path))


def _first(tests: TestSets) -> Dataset:
    return next(iter(tests.values()))[0]


def _reopen(request: Request, corpus: Dataset, out: Path) -> TestSets:
    """An address from a file is never run as a command."""
    remedy = f"Give it again with --against {request.name}=PATH, or pass --drop {request.name} to stop guarding it."
    if request.address is None or REDACTED in request.address or "pipe:" in request.address:
        raise UserError(f"{out} also guards {request.name}, and does not keep its whole address. {remedy}")
    try:
        tests = guarded_in(request.name, request.address, corpus)
    except UserError as error:
        raise UserError(f"{out} also guards {request.name}, which cannot be opened: {error} {remedy}") from None
    say(f"Also guarding {request.name}, as before. --drop {request.name} would stop that.")
    return tests


def _refuse_replacing(before: Request, now: Request, dataset: Dataset, out: Path) -> None:
    """Other images under an old name would drop the old ones unsaid. Those at the old address have simply changed."""
    same_place = now.address == before.address or (now.data == before.data and os.path.isabs(now.data))
    if before.version in (now.version, dataset.fingerprint) or (same_place and REDACTED not in str(now.address)):
        return
    raise UserError(
        f"{out} already guards other images as {now.name}, from {before.address or before.data}. "
        f"Give the new ones another name, or add --drop {now.name} to replace them."
    )


def _gather(register: Register, specs: Sequence[str], corpus: Dataset, out: Path) -> tuple[list[Request], TestSets]:
    """The test sets that the folder has, and then those that are given."""
    given, requests, tests = names_and_addresses(specs), [], TestSets()
    for request in register.requests.values():
        if request.name not in given:
            tests |= _reopen(request, corpus, out)
            requests.append(request)
    for name, address in given.items():
        own = guarded_in(name, address, corpus)
        requests.append(Request(name, _from_anywhere(address), _first(own).name, version_of(_first(own))))
        if name in register.requests:
            _refuse_replacing(register.requests[name], requests[-1], _first(own), out)
        tests |= own
    return requests, tests


def _earlier_place(out: Path) -> Path:
    """Named by the samples of the present list, since its header does not decide whether a run can continue."""
    lines = (out / EXCLUDE).read_bytes().splitlines(keepends=True)
    samples = b"".join(line for line in lines if not line.startswith(b"#"))
    return out / EARLIER / f"exclude-{digest(samples)}.txt"


def _keep_earlier_list(out: Path) -> Path | None:
    """A run that is under way can only continue with the samples that it began with."""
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
    """Returns the summary. An array's `task` only does its share of the search."""
    output, corpus = Output(out, DEDUP), open_dataset(data, fields=fields)
    register = _without(read_register(out), dropped)
    requests, tests = _gather(register, specs, corpus, out)
    within = within or register.within
    if not (tests or within):
        raise UserError("There is nothing to compare with. Pass --against <test set>, or --within.")

    announce(corpus, "Searching")
    for name, (dataset, rows) in tests.items():
        announce(dataset, f"Guarding {name}" if len(rows) == len(dataset) else f"Guarding {name}, {len(rows):,} of")
    output.reserve()
    with output.replacing(REGISTER) as new:
        write_json(new / REGISTER, {"version": VERSION, "test_sets": list(map(asdict, requests)), "within": within})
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
