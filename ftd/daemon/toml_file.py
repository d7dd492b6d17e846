"""Reads a TOML file into a struct. Each error names the line, the key and the likely fix."""

import codecs
import difflib
import math
import re
import tomllib
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from ftd.errors import FtdError
from ftd.units import parse_bytes, parse_seconds

MAX_FILE_BYTES = 1 << 20
Key = tuple[str, ...]
Table = TypeVar("Table")
_UNITS = {"seconds": parse_seconds, "bytes": parse_bytes}
_TOML_WORDS = {"`str`": "text in quotes", "`object`": "a table", "`array`": "a [list]"}


def read_text(path: str) -> str:
    """Reads a file with any byte order mark and line ends. Raises OSError and ValueError."""
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("the file is larger than 1 MiB")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and len(data) > 2
    return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")


class TomlFile:
    """A parsed file that keeps its text, so that errors can give line numbers."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._text = read_text(path)
            self._data = tomllib.loads(self._text)
        except OSError as error:
            raise FtdError(f"cannot read {path}: {error.strerror}") from None
        except tomllib.TOMLDecodeError as error:
            hint = '; text and quantities go in quotes, as in "30s"'
            is_value = str(error).startswith(("Invalid value", "Expected newline"))
            raise FtdError(f"{path}: {error}{hint * is_value}") from None
        except (ValueError, RecursionError) as error:
            raise FtdError(f"{path}: {error}") from None

    def convert(self, kind: type[Table]) -> Table:
        self._root = inspect.type_info(kind)
        try:
            return msgspec.convert(self._plain(self._data, self._root, ()), kind, str_keys=True)
        except msgspec.ValidationError as error:
            problem, _, where = str(error).replace(" | null", "").partition(" - at ")
            for python, toml in _TOML_WORDS.items():
                problem = problem.replace(python, toml)
            key = tuple(re.findall(r"\.(\w+)", where))
            problem = problem[:1].lower() + problem[1:]
            raise self.error_at(key, f"{'.'.join(key)}: {problem}" if key else problem) from None

    def error_at(self, key: Key, problem: str) -> FtdError:
        line = self._line_of(key)
        return FtdError(f"{self._path}: {problem}" + (f" (line {line})" if line else ""))

    def _plain(self, value: Any, kind: inspect.Type, key: Key) -> Any:
        """Converts the quantities in `value` to numbers. Refuses unknown keys and choices."""
        name = ".".join(key)
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error_at(key, f"{name} must be a finite number")
        for option in _options(kind):
            match option, value:
                case inspect.Metadata(extra={"unit": unit}), str():
                    try:
                        return _UNITS[unit](value)
                    except ValueError as error:
                        raise self.error_at(key, f"{name}: {error}") from None
                case inspect.StructType(fields=fields), dict():
                    known = {field.encode_name: field.type for field in fields}
                    if (stray := next((k for k in value if k not in known), None)) is not None:
                        raise self._unknown((*key, stray), list(known))
                    return {k: self._plain(v, known[k], (*key, k)) for k, v in value.items()}
                case inspect.DictType(value_type=inner), dict():
                    return {k: self._plain(v, inner, (*key, k)) for k, v in value.items()}
                case inspect.CollectionType(item_type=inner), list():
                    return [self._plain(item, inner, key) for item in value]
                case inspect.LiteralType(values=choices), str() if value not in choices:
                    words = list(map(str, choices))
                    raise self.error_at(key, f"{name} cannot be {value!r}; {_hint(value, words)}")
        return value

    def _unknown(self, key: Key, siblings: list[str]) -> FtdError:
        *table, stray = key
        hint = _hint(stray, siblings)
        # Everything below a [header] belongs to it, so a right key often lands in a wrong table.
        if home := next((k for k in _keys(self._root, ()) if k[-1] == stray), None):
            place = f"under [{'.'.join(home[:-1])}]" if home[:-1] else "above the first [table]"
            hint = f"it belongs {place}"
        where = f" in [{'.'.join(table)}]" if table else ""
        return self.error_at(key, f"unknown field `{stray}`{where}; {hint}")

    def _line_of(self, key: Key) -> int | None:
        """Finds the line that sets `key`, or else the inline table around it."""
        table: Key = ()
        best, depth = None, 0
        for number, line in enumerate(self._text.split("\n"), 1):
            if header := re.match(r"\s*\[+([\w.\"' -]+)\]", line):
                found = table = _split(header[1])
            elif setting := re.match(r"([\w.\"' \t-]+)=", line):
                found = (*table, *_split(setting[1]))
            else:
                continue
            shared = min(len(found), len(key))
            if shared > depth and found[:shared] == key[:shared]:
                best, depth = number, shared
        return best


def _split(dotted: str) -> Key:
    return tuple(part.strip(" \t\"'") for part in dotted.split("."))


def _hint(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean `{close[0]}`?" if close else f"the choices are {', '.join(choices)}"


def _options(kind: inspect.Type) -> Iterator[inspect.Type]:
    """Yields a type, and the types inside its unions and annotations."""
    yield kind
    if isinstance(kind, inspect.Metadata):
        yield from _options(kind.type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _options(member)


def _keys(kind: inspect.Type, table: Key) -> Iterator[Key]:
    for option in _options(kind):
        if isinstance(option, inspect.StructType):
            for field in option.fields:
                yield (*table, field.encode_name)
                yield from _keys(field.type, (*table, field.encode_name))
