"""Formats values for people, and makes users' text safe for a terminal or a log."""

from collections.abc import Iterable

NAMES_LISTED = 20


def one_line(text: str) -> str:
    """Spells out control characters, so that text can neither move the cursor nor forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def lines(text: str) -> str:
    return "\n".join(one_line(line.expandtabs()) for line in text.rstrip("\n").split("\n"))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def encodable(text: str) -> str:
    """Spells out lone surrogates, as from a file's name, which no message can carry."""
    return text.encode(errors="backslashreplace").decode()


def listed(names: Iterable[str], limit: int = NAMES_LISTED) -> str:
    """Joins the first few names with commas, and counts the rest."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Suggests the choice nearest to a mistyped word. Empty if none is near."""
    import difflib  # only on a typo, as every process of ftd imports this module

    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]}?" if close else ""


def sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}."


def with_reason(fact: str, reason: str) -> str:
    return f"{fact}: {reason}" if reason else fact
