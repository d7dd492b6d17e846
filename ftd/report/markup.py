"""HTML in which every plain string is text: only `Html` is markup."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from ftd import text


class Html(str):
    pass


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, /, *children: Content, **attributes: str | bool) -> Html:
    """Makes an element, escaping its text. `name` may carry classes, as in "div.row.wide"."""
    element, *classes = name.split(".")
    written = f' class="{" ".join(classes)}"' if any(classes) else ""
    for key, value in attributes.items():
        if value is True:
            written += f" {key}"
        elif value:
            written += f' {key.replace("_", "-")}="{escape(text.one_line(value))}"'
    return Html(f"<{element}{written}>{join(children)}</{element}>")


def join(content: Content) -> Html:
    if content is None or isinstance(content, Html):
        return content or Html()
    if isinstance(content, str):
        return Html(escape(text.one_line(content)))
    return Html("".join(map(join, content)))


def block(lines: str) -> Html:
    return tag("pre", Html(escape(text.lines(lines))))


def table(name: str, heading: Iterable[str], rows: Iterable[Iterable[Content]]) -> Html:
    return tag(
        f"table.{name}",
        tag("tr", (tag("th", cell) for cell in heading)),
        (tag("tr", (tag("td", cell) for cell in row)) for row in rows),
    )
