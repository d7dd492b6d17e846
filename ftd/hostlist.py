"""Host lists as Slurm and pdsh write them, such as `gpu[01-08],gpu12`."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from ftd.core.membership.selection import natural_key
from ftd.errors import FtdError
from ftd.protocol.gossip import MAX_HOSTS
from ftd.text import one_line

_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")
_NUMBER = re.compile(r"[0-9]{1,18}")
_SYNTAX = re.compile(r"[\[\],\s]")


def expand(hostlist: str) -> list[str]:
    """In the order written, each name once. A range is padded like its first number."""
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
    return FtdError(
        one_line(f"cannot read the host list '{hostlist}': {problem}; write it as gpu[01-08],gpu12")
    )


def fold(names: Iterable[str]) -> str:
    """The inverse of `expand`, but for the order."""
    return ",".join(piece for piece, _ in pieces(names))


def brief(names: Iterable[str], width: int = 80) -> str:
    """As much of the list as fits, and a count of the rest."""
    (first, _), *rest = list(pieces(names, width)) or [("", 0)]
    return f"{first} and {sum(count for _, count in rest)} more" if rest else first


def pieces(names: Iterable[str], width: float = math.inf) -> Iterator[tuple[str, int]]:
    """Host lists that together hold all names, each with its count and near `width` at most."""
    piece, count = "", 0
    for item, size in _items(set(names), width):
        if piece and len(piece) + 1 + len(item) > width:
            yield piece, count
            piece, count = "", 0
        piece, count = f"{piece},{item}" if piece else item, count + size
    if piece:
        yield piece, count


def _items(names: set[str], width: float) -> Iterator[tuple[str, int]]:
    splits = {name: _splits(name) for name in sorted(names, key=natural_key)}
    kin = Counter(frame for options in splits.values() for frame, _ in options)
    families: dict[str | tuple[str, str], list[str]] = defaultdict(list)
    for name, options in splits.items():
        # The number that varies need not be the last, as in gpu07.dc2.example.com.
        best = max(reversed(options), key=lambda option: kin[option[0]], default=None)
        families[best[0] if best else name].append(best[1] if best else "")
    for frame, numbers in families.items():
        if isinstance(frame, str):
            yield frame, 1
        else:
            yield from _family(*frame, numbers, width)


def _splits(name: str) -> list[tuple[tuple[str, str], str]]:
    """Each way to see the name as a number between a prefix and a suffix."""
    numbers = [] if _SYNTAX.search(name) else _NUMBER.finditer(name)
    return [((name[: n.start()], name[n.end() :]), n[0]) for n in numbers]


def _family(
    prefix: str, suffix: str, numbers: list[str], width: float
) -> Iterator[tuple[str, int]]:
    def item() -> tuple[str, int]:
        return (f"{prefix}[{inside}]{suffix}" if count > 1 else prefix + inside + suffix), count

    inside, count = "", 0
    for run, size in _runs(numbers):
        if count and len(f"{prefix}[{inside},{run}]{suffix}") > width:
            yield item()
            inside, count = "", 0
        inside, count = f"{inside},{run}" if count else run, count + size
    yield item()


def _runs(numbers: list[str]) -> Iterator[tuple[str, int]]:
    runs: list[list[str]] = []
    for digits in sorted(numbers, key=lambda digits: (len(digits), digits)):
        if runs and digits == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(digits)
        else:
            runs.append([digits])
    for run in runs:
        yield f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0], len(run)
