"""The register of a dedup folder: the test sets that it guards, which accumulate from one search to the next."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from swinvit.console import say, warn
from swinvit.data.dataset import Dataset
from swinvit.data.remote.addresses import REDACTED, describe, is_remote
from swinvit.data.sampling.exclusions import SUMMARY_VERSION
from swinvit.data.shards.contents import version_of
from swinvit.data.sources.layouts.asking import FIELDS, explicit_parts, joined_parts
from swinvit.dedup.results import OVERRULED, SUMMARY, WITHIN, TestSets
from swinvit.errors import UserError, nearest
from swinvit.files import read_json, write_json
from swinvit.transfer.guarding import guarded_in
from swinvit.transfer.tasks import names_and_addresses

VERSION = 1
REGISTER = "test_sets.json"
DROP_WITHIN = "within"  # what --drop calls the search within the corpus


@dataclass(frozen=True)
class Request:
    """A test set or task that the folder guards."""

    name: str
    address: str | None  # without credentials. None where it is not known
    data: str  # the name of its first data set
    version: str  # of that data set, or else its fingerprint


@dataclass(frozen=True)
class Register:
    requests: dict[str, Request]  # by name
    within: bool  # whether copies inside the corpus are looked for too


def _register_from_summary(path: Path) -> Register:
    """A folder of version 1 has no register. Its summary names each test set, but not the task that one came from."""
    tests = {test["name"]: test for test in read_json(path, SUMMARY_VERSION)["test_sets"]}
    requests = {}
    for name, test in tests.items():
        if name == WITHIN or name.endswith(":val"):
            continue
        came_from_a_task = f"{name}:val" in tests
        address = None if came_from_a_task else test["data"]
        requests[name] = Request(name, address, test["data"], test["fingerprint"])
    return Register(requests, within=WITHIN in tests)


def read_register(out: Path) -> Register:
    if (out / REGISTER).exists():
        stored = read_json(out / REGISTER, VERSION)
        requests = {test["name"]: Request(**test) for test in stored["test_sets"]}
        return Register(requests, stored["within"])
    if (out / SUMMARY).exists():
        return _register_from_summary(out / SUMMARY)
    return Register({}, within=False)


def write_register(folder: Path, register: Register) -> None:
    test_sets = [asdict(request) for request in register.requests.values()]
    write_json(folder / REGISTER, {"version": VERSION, "test_sets": test_sets, "within": register.within})


def own_inputs(out: Path) -> list[str]:
    """Returns the addresses that a search in that folder reads without being told to."""
    addresses = [str(out / OVERRULED)]
    if (out / REGISTER).exists():
        for test in read_json(out / REGISTER, VERSION)["test_sets"]:
            if test["address"] and REDACTED not in test["address"]:
                addresses.append(test["address"])
    return addresses


def without(register: Register, dropped: Sequence[str]) -> Register:
    known = list(register.requests)
    if register.within:
        known.append(DROP_WITHIN)
    for name in dropped:
        if name not in known:
            hint = nearest(name, known) if known else ""
            warn(f"There is no test set {name} to drop. {hint}")
    requests = {name: request for name, request in register.requests.items() if name not in dropped}
    return Register(requests, register.within and DROP_WITHIN not in dropped)


def _storable(address: str) -> str:
    """Returns the address without credentials, and with paths that hold from any working folder."""
    if splits := explicit_parts(address):
        return joined_parts({name: part if name in FIELDS else _storable(part) for name, part in splits.items()})
    parts = []
    for part in address.split("::"):
        if is_remote(part) or part == "download" or part.startswith("$"):
            parts.append(describe(part))
        else:
            parts.append(os.path.abspath(os.path.expanduser(part)))
    return "::".join(parts)


def _reopen(request: Request, corpus: Dataset, out: Path) -> TestSets:
    """Opens a test set of an earlier search. An address that comes from a file is never run as a command."""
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
    """Refuses other images under an old name, since the old ones would silently stop being guarded."""
    if before.version in (now.version, dataset.fingerprint):
        return
    is_same_place = now.address == before.address or (now.data == before.data and os.path.isabs(now.data))
    if is_same_place and REDACTED not in str(now.address):
        return  # the images there have simply changed
    raise UserError(
        f"{out} already guards other images as {now.name}, from {before.address or before.data}. "
        f"Give the new ones another name, or add --drop {now.name} to replace them."
    )


def gather_test_sets(
    register: Register, specs: Sequence[str], corpus: Dataset, out: Path
) -> tuple[dict[str, Request], TestSets]:
    """Returns the requests and their images: first those that the folder has, and then those that are given."""
    given = names_and_addresses(specs)
    requests = {}
    tests = TestSets()
    for name, request in register.requests.items():
        if name not in given:
            tests |= _reopen(request, corpus, out)
            requests[name] = request
    for name, address in given.items():
        guarded = guarded_in(name, address, corpus)
        first_dataset, _ = next(iter(guarded.values()))
        requests[name] = Request(name, _storable(address), first_dataset.name, version_of(first_dataset))
        if name in register.requests:
            _refuse_replacing(register.requests[name], requests[name], first_dataset, out)
        tests |= guarded
    return requests, tests
