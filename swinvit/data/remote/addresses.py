"""What a user may write for a set of shards, and how to show it without its credentials."""

import glob
import math
import os
import re
from pathlib import Path

from swinvit.errors import UserError
from swinvit.recipe.schema import Address

MAX_SHARDS = 1_000_000
MAX_NESTED_BRACES = 8  # from this many on, even nested ones are taken to multiply
REDACTED = "<redacted>"
SCHEMES = ("http", "https", "s3", "gs", "hf")
# The parameters of signed URLs at Amazon, Google and Azure, and the usual names of tokens.
_CREDENTIAL = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eptvr]|spr|sk\w+|\w*token)=",
    re.IGNORECASE,
)
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".parquet")


def is_pipe(address: str) -> bool:
    return address.startswith("pipe:")


def is_remote(address: str) -> bool:
    return is_pipe(address) or bool(re.match(r"\w+://", address))


def shard_name(address: str) -> str:
    if not is_remote(address):
        return os.path.basename(address)
    text = address if is_pipe(address) else address.split("?")[0]
    names = re.findall(r"[^\s/'\"=?@]+\.(?:tar(?:\.gz|\.bz2|\.xz)?|tgz|parquet)\b", text)
    return names[-1] if names else "shard"


def redact(address: str) -> str:
    """Returns an address fit for logs and run folders. A command may hold a secret, so only its shard is shown."""
    if "pipe:" in address:
        return f"pipe:{REDACTED} {shard_name(address[address.index('pipe:') :])}"
    address = re.sub(r"(?<=://)[^/]*@", f"{REDACTED}@", address)
    return re.sub(r"(://[^?]*\?).*", rf"\1{REDACTED}", address, flags=re.DOTALL)  # a URL may hold spaces


def without_secrets(address: str) -> str:
    """Returns what tells an address from others, however often it is signed anew. It is only for digests."""
    if is_pipe(address):
        return address
    query = address.partition("?")[2] if is_remote(address) else ""
    return redact(address) + "&".join(part for part in query.split("&") if not _CREDENTIAL.match(part))


def describe(address: Address) -> str:
    return redact(address) if isinstance(address, str) else "::".join(map(redact, address))


def _from_environment(match: re.Match[str]) -> str:
    if (value := os.environ.get(f"WDS_{match[1]}")) is None:
        raise UserError(f"An address uses {match[0]}, but WDS_{match[1]} is not set. Export it.")
    return value


def _count_of_names(pattern: str) -> int:
    """Estimates how many names a pattern's braces stand for."""
    ranges = []
    for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern):
        ranges.append(abs(int(last) - int(first)) + 1)
    for first, last in re.findall(r"\{([a-zA-Z])\.\.([a-zA-Z])", pattern):
        ranges.append(abs(ord(last) - ord(first)) + 1)
    choices = [inner.count(",") + 1 for inner in re.findall(r"\{([^{}]*)\}", pattern)]
    is_nested = re.search(r"\{[^}]*\{", pattern)
    if is_nested and len(ranges) + len(choices) < MAX_NESTED_BRACES:
        return sum(ranges)  # they are alternatives
    return math.prod(ranges + choices)


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern and "}" not in pattern:
        return [pattern]
    from webdataset.shardlists import expand_urls  # it imports torch, which takes a second

    if _count_of_names(pattern) > MAX_SHARDS:  # counted first, since all names are made at once
        raise UserError(f"{redact(pattern)} names more than the limit of {MAX_SHARDS:,} shards. Check the range.")
    try:
        return list(expand_urls(pattern.replace("\\", "\\\\")))  # a backslash belongs to a command, and stays
    except ValueError:
        raise UserError(f"{redact(pattern)} has unbalanced braces. Write ranges as {{0000..4095}}.") from None


def _expand_one(pattern: str) -> list[str]:
    pattern = re.sub(r"\$\{(\w+)\}", _from_environment, pattern.strip().removeprefix("file://"))
    if REDACTED in pattern:
        raise UserError(f"{pattern} was stored without its credentials. Give the whole address again.")
    if is_remote(pattern) and not is_pipe(pattern) and pattern.partition("://")[0] not in SCHEMES:
        raise UserError(f"{redact(pattern)}: the schemes are {', '.join(SCHEMES)}. Use pipe:<command> for any other.")
    pattern = os.path.expanduser(re.sub(r"\|\d+$", "", pattern))  # timm appends a sample count
    if os.path.exists(pattern):
        return [os.path.abspath(pattern)]
    found = []
    for name in _expand_braces(pattern):
        if is_remote(name):
            found.append(name)
        elif os.path.exists(name):
            found.append(os.path.abspath(name))
        elif matches := sorted(glob.glob(name)):
            found += map(os.path.abspath, matches)
        else:
            raise UserError(f"{name} does not exist. Check the path, or restore what is missing.")
    return found


def expand(address: Address) -> list[str]:
    """Splits on `::`, then fills in `${X}` from WDS_X, brace ranges and globs. Local paths become absolute."""
    patterns = [address] if isinstance(address, str) else address
    found = []
    for part in (part for pattern in patterns for part in pattern.split("::")):
        if part.strip():
            found += _expand_one(part)
    if not found:
        raise UserError("The address of the data is empty. Give a folder or a shard pattern.")
    seen = set()
    for name in found:
        if name in seen:
            raise UserError(f"{redact(name)} is named twice, so its samples would count twice. Name it once.")
        seen.add(name)
    return found


def shards_in(folder: Path) -> list[str]:
    names = (name for name in os.listdir(folder) if name.lower().endswith(SHARD_SUFFIXES) and name[0] != ".")
    return [str(folder / name) for name in sorted(names)]
