"""What `ftd doctor` finds."""

from typing import Literal

from msgspec import Struct

DIAGNOSIS_FORMAT = 1


class Result(Struct, frozen=True):
    check: str
    outcome: Literal["ok", "skipped", "warning", "failed"]
    detail: str


class Diagnosis(Struct, frozen=True):
    format: int
    passed: bool
    results: tuple[Result, ...]
