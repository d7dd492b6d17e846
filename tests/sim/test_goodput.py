"""The goodput model, on traces small enough to work out by hand."""

import json

import pytest

from benchmarks.goodput import (
    DAY,
    Case,
    Change,
    Event,
    Fallback,
    Policy,
    after_set_up,
    goodput,
    main,
    replay,
)

TRACE = [
    ("x", 1, "fault_start"),
    ("x", 2, "fault_start"),  # on a host that is already down
    ("x", 3, "fault_end"),
    ("x", 4, "fault_end"),
    ("y", 5, "fault_start"),  # lasts no time
    ("y", 5, "fault_end"),
    ("x", 6, "fault_start"),
    ("y", 6, "fault_start"),
    ("y", 8, "fault_end"),
]
EVENTS = [Event(*event) for event in TRACE]


def test_a_job_without_spares_shrinks_and_grows_with_the_trace():
    expected = [(1, 1, 0.75), (4, 0, 1), (5, 1, 1), (6, 2, 0.5), (8, 0, 0.75)]
    assert replay(EVENTS, 4, 0, seed=0) == [(day * DAY, *rest) for day, *rest in expected]


@pytest.mark.parametrize("seed", range(4))
def test_spares_keep_the_job_whole_and_their_repair_interrupts_nobody(seed):
    changes = replay(EVENTS, 4, 2, seed)
    assert all(change.lost and change.share == 1 for change in changes)


def test_each_interruption_costs_its_unsaved_work_and_its_downtime():
    policy = Policy("", 0.1, Fallback(0, 0, 5), Fallback(10, 2, 20), Fallback(100, 0, 50))
    changes = [Change(31, 1, 0.5), Change(40, 1, 0.5), Change(100, 0, 1), Change(250, 2, 1)]
    kept = 20 + 0 + 0.5 * (100 - 60) + 100 + (400 - 300)
    assert goodput(policy, changes, 400) == pytest.approx(0.9 * kept / 400)


def test_in_place_a_new_host_is_missing_for_its_set_up_unless_it_stood_by():
    replaced, shrunk, regrown = Change(10, 1, 1), Change(20, 2, 0.5), Change(90, 0, 1)
    case = Case("", [replaced, shrunk, regrown], span_s=200, hosts=4, has_spares=False)
    assert after_set_up(case, 30) == [(10, 1, 0.75), (20, 2, 0.25), (40, 0, 0.5), (120, 0, 1)]
    assert after_set_up(case._replace(has_spares=True), 30) == [replaced, shrunk, (120, 0, 1)]
    assert after_set_up(case._replace(span_s=100), 30)[-1] == (40, 0, 0.5)


def test_the_result_says_that_it_is_a_model_and_follows_its_assumptions(tmp_path, capsys):
    trace = tmp_path / "trace.json"
    trace.write_text(
        json.dumps([dict(zip(Event.__struct_fields__, e, strict=True)) for e in TRACE])
    )

    def shares(*options):
        assert main([str(trace), "--hosts", "4", "--spares", "0", *options]) == 0
        output = capsys.readouterr().out
        assert "This is a model" in output and "NCCL" in output
        assert "measured" in output and "assumed" in output
        rows = [line for line in output.splitlines() if line.startswith("| Trace")]
        return [[float(cell.strip(" %")) for cell in row.split("|")[5:-1]] for row in rows]

    (up, in_place, ftd, tuned, plain), (_, in_place_later, ftd_later, *_) = shares()
    assert up == pytest.approx(100 * (1 + 3 * 0.75 + 2 + 2 * 0.5) / 8, abs=0.06)
    assert up > max(in_place, ftd, tuned) and min(in_place, ftd, tuned) > plain
    assert in_place - in_place_later < ftd - ftd_later
    [[_, slow_in_place, slow_ftd, *_]] = shares("--nccl-s", "6000", "--build-s", "30")
    assert slow_in_place < in_place - 1 and slow_ftd < ftd - 1


@pytest.mark.parametrize(
    ("text", "complaint"),
    [(None, "No such file"), ("[{", "truncated"), ("[]", "no time"), ('[{"a": 1}]', "node_id")],
)
def test_a_bad_trace_is_explained(tmp_path, capsys, text, complaint):
    trace = tmp_path / "trace.json"
    if text is not None:
        trace.write_text(text)
    with pytest.raises(SystemExit):
        main([str(trace)])
    assert complaint in capsys.readouterr().err
