"""A job's ledger as `ftd history` tells it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec.structs import asdict

from ftd import text
from ftd.cli.jobs import checkpoint_json, open_job
from ftd.cli.output import ALARM, HEADING, WARNING, Line, local_time, show, show_json
from ftd.core.incidents import all_incidents, counts_steps, describe, grounds, plural, source
from ftd.protocol.records import Cause, Ended, Generation, Noticed, Record
from ftd.store.catalog import catalog, listed

_SOURCES = {"memory": "restored from memory", "store": "restored from the store"}


class _Event(NamedTuple):
    record: Record
    words: str
    causes: tuple[Cause, ...]
    style: str = ""


async def tell_history(location: str, as_json: bool) -> None:
    async with open_job(location) as (_, records):
        if as_json:
            show_json(_as_json(records))
        else:
            show(_lines(records))


def _lines(records: Sequence[Record]) -> Iterator[Line]:
    state = records[-1].state
    yield Line(f"job {state.name}: {state.status}", HEADING)
    shown = {""}
    for record, words, causes, style in _events(records):
        yield Line(
            f"{local_time(record.time)}  generation {record.state.generation}  {words}", style
        )
        for cause in causes:
            yield from (Line(f"    {line}") for line in grounds(cause))
            if cause.traceback not in shown:
                shown.add(cause.traceback)
                yield from (Line(f"    {line}") for line in text.lines(cause.traceback).split("\n"))


def _events(records: Sequence[Record]) -> Iterator[_Event]:
    incidents = {incident.generation: incident for incident in all_incidents(records)}
    generations = [record.body for record in records if isinstance(record.body, Generation)]
    # A run opens on one host and then forms. If nothing came between, that is one event.
    formed = {
        first.number: second
        for first, second in pairwise(generations)
        if first.opens and second.training and second.number not in incidents
    }
    for record in records:
        body = record.body
        if isinstance(body, Ended):
            style = ALARM if body.outcome == "failed" else ""
            yield _Event(record, _ending(body), body.causes, style)
        elif isinstance(body, Noticed):
            yield _Event(record, describe(body.causes), body.causes, WARNING)
        elif isinstance(body, Generation) and body.number - 1 not in formed:
            incident = incidents.get(body.number)
            words = incident.line() if incident else describe(body.causes)
            if body.opens:
                words = f"run began: {words}"
            sequel = _sequel(formed.get(body.number, body))
            yield _Event(record, f"{words}; {sequel}" if words else sequel, body.causes)


def _sequel(generation: Generation) -> str:
    if not generation.training:
        return f"waiting for hosts at step {generation.start_step}"
    hosts = listed([member.name for member in generation.members])
    ranks = f"training with {plural(generation.world_size, 'rank')} on {hosts}"
    if generation.restore is None:
        is_first = any(cause.kind == "formed" for cause in generation.causes)
        return f"{ranks} from scratch" if is_first or counts_steps(generation) else ranks
    origin = generation.restore.origin
    how = f"restored from {origin}" if origin else _SOURCES[source(generation)]
    return f"{ranks} from step {generation.start_step}, {how}"


def _ending(end: Ended) -> str:
    # The reasons of the other outcomes continue the sentence: "stopped by SIGTERM".
    separator = ": " if end.outcome == "failed" else " "
    words = f"run {end.outcome}{separator}{end.reason}" if end.reason else f"run {end.outcome}"
    return f"{words}; {describe(end.causes)}" if end.causes else words


def _as_json(records: Sequence[Record]) -> dict[str, Any]:
    state = records[-1].state
    return {
        "job": state.name,
        "id": state.job,
        "status": state.status,
        "incidents": [asdict(i) | {"line": i.line()} for i in all_incidents(records)],
        "generations": [
            _generation_json(record.body, record.time)
            for record in records
            if isinstance(record.body, Generation)
        ],
        "endings": [
            {"time": record.time, "generation": record.state.generation, **asdict(record.body)}
            for record in records
            if isinstance(record.body, Ended)
        ],
        "notices": [
            {"time": record.time, "generation": record.state.generation, **asdict(record.body)}
            for record in records
            if isinstance(record.body, Noticed)
        ],
        "checkpoints": [checkpoint_json(entry) for entry in catalog(records)],
    }


def _generation_json(generation: Generation, time: float) -> dict[str, Any]:
    ranks = generation.ranks()
    return {
        "number": generation.number,
        "time": time,
        "training": generation.training,
        "world_size": generation.world_size,
        "step": generation.start_step,
        "source": source(generation),
        "causes": generation.causes,
        "members": [{"name": m.name, "ranks": list(ranks[m.nonce])} for m in generation.members],
    }
