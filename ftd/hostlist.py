"""Host lists as Slurm and pdsh write them, such as `gpu[01-08],gpu12`."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from ftd.core.membership.selection import natural_key
from ftd.errors import FtdError, OneLineError
from ftd.protocol.gossip import MAX_HOSTS

_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")
_NUMBER = re.compile(r"[0-9]{1,18}")
_SYNTAX = re.compile(r"[\[\],\s]")


def expand(hostlist: str) -> list[str]:
    """Returns each name once, in the order written. A range is padded like its first number."""
    names: list[str] = []
    for item in _ITEM.findall(hostlist):
        parts = _BRACKETS.split(item)
        if any(map(_SYNTAX.search, parts[::2])):
            raise _malformed(hostlist, "its brackets do not pair up")
        ranges = [list(_ranges(inside, hostlist)) for inside in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in bracket) for bracket in ranges)
        if len(names) + count > MAX_HOSTS:
            raise _malformed(hostlist, f"it names more than {MAX_HOSTS} hosts")
        choices = [[str(n).zfill(width) for span, width in b for n in span] for b in ranges]
        for numbers in itertools.product(*choices):
            parts[1::2] = numbers
            names.append("".join(parts))
    if not names:
        raise _malformed(hostlist, "it names no host")
    return list(dict.fromkeys(names))


def _ranges(inside: str, hostlist: str) -> Iterator[tuple[range, int]]:
    for piece in inside.split(","):
        if not (found := _RANGE.fullmatch(piece)):
            raise _malformed(hostlist, f"[{piece}] is neither a number nor a range")
        first, last = found[1], found[2] or found[1]
        if int(first) > int(last):
            raise _malformed(hostlist, f"[{piece}] runs backwards")
        yield range(int(first), int(last) + 1), len(first)


def _malformed(hostlist: str, problem: str) -> FtdError:
    example = "write it as gpu[01-08],gpu12"
    return OneLineError(f"cannot read the host list '{hostlist}': {problem}; {example}")


def fold(names: Iterable[str]) -> str:
    """Writes names as one host list: the inverse of `expand`, but for the order."""
    return ",".join(piece for piece, _ in pieces(names))


def brief(names: Iterable[str], width: int = 80) -> str:
    """Returns as much of the host list as fits in `width`, and a count of the rest."""
    (first, _), *rest = list(pieces(names, width)) or [("", 0)]
    return f"{first} and {sum(count for _, count in rest)} more" if rest else first


def with_verb(names: Collection[str], singular: str = "is", plural: str = "are") -> str:
    """Makes a sentence's subject and verb, such as "gpu[01-08] are"."""
    return f"{brief(names)} {singular if len(set(names)) == 1 else plural}"


def pieces(names: Iterable[str], width: float = math.inf) -> Iterator[tuple[str, int]]:
    """Splits names into host lists of about `width` at most, each with its count of hosts."""
    return _pack(_items(set(names), width), width)


def _pack(items: Iterable[tuple[str, int]], width: float) -> Iterator[tuple[str, int]]:
    """Joins items with commas into pieces of up to `width`, and adds up their counts."""
    piece, count = "", 0
    for item, size in items:
        if piece and len(piece) + 1 + len(item) > width:
            yield piece, count
            piece, count = "", 0
        piece, count = f"{piece},{item}" if piece else item, count + size
    if piece:
        yield piece, count


def _items(names: set[str], width: float) -> Iterator[tuple[str, int]]:
    """Groups names that differ in one number, as in `gpu[01-08]`, each with its count."""
    splits = {name: _splits(name) for name in sorted(names, key=natural_key)}
    sharers = Counter(affixes for options in splits.values() for affixes, _ in options)
    groups: dict[str | tuple[str, str], list[str]] = defaultdict(list)
    for name, options in splits.items():
        # The number that varies need not be the last, as in gpu07.dc2.example.com.
        best = max(reversed(options), key=lambda option: sharers[option[0]], default=None)
        groups[best[0] if best else name].append(best[1] if best else "")
    for affixes, numbers in groups.items():
        if isinstance(affixes, str):
            yield affixes, 1
            continue
        prefix, suffix = affixes
        for inside, count in _pack(_runs(numbers), width - len(f"{prefix}[]{suffix}")):
            yield f"{prefix}[{inside}]{suffix}" if count > 1 else prefix + inside + suffix, count


def _splits(name: str) -> list[tuple[tuple[str, str], str]]:
    """Each way to see the name as a number between a prefix and a suffix."""
    numbers = [] if _SYNTAX.search(name) else _NUMBER.finditer(name)
    return [((name[: n.start()], name[n.end() :]), n[0]) for n in numbers]


def _runs(numbers: list[str]) -> Iterator[tuple[str, int]]:
    """Yields ranges such as `01-08`, each with its count."""
    runs: list[list[str]] = []
    for digits in sorted(numbers, key=lambda digits: (len(digits), digits)):
        if runs and digits == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(digits)
        else:
            runs.append([digits])
    for run in runs:
        yield f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0], len(run)
