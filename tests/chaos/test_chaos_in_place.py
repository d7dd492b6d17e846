"""The short form of `python -m tests.chaos --in-place`, and proof that its checks can fail."""

import pytest

from tests.chaos.hosts import Pace
from tests.chaos.paths import count_paths
from tests.chaos.storm import run_storm
from tests.e2e.network import require_namespaces


def test_a_storm_ends_at_the_weights_and_buffers_of_a_plain_replay(tmp_path, seaweed):
    require_namespaces()
    pace = Pace(setup=0.5, late=0)
    outcome = run_storm(tmp_path, seaweed, "ddp", seed=1, faults=6, pace=pace, in_place=True)
    assert outcome.faults.total() == 6
    assert outcome.weight_error < 1e-9
    assert outcome.paths.most_survived >= 1


def generation(number, names, in_place=None):
    members = [{"name": name, "nonce": name} for name in names]
    causes = [] if in_place else [{"kind": "restarted", "detail": "why"}]
    keys = "number", "training", "members", "in_place", "causes"
    return dict(zip(keys, (number, True, members, in_place, causes), strict=True))


def test_the_ledger_is_held_to_the_process_ids():
    admits = {"joiners": ["c"], "reloads": False}
    ledger = [generation(1, "ab"), generation(2, "bc", admits), generation(3, "bc")]

    def count(*pids):
        places = [(record["number"], m["name"]) for record in ledger for m in record["members"]]
        began = zip(places, pids, strict=True)
        return count_paths(ledger, [{"generation": g, "host": h, "pid": p} for (g, h), p in began])

    assert count(1, 2, 2, 3, 4, 5) == ({"admitted": 1, "restarted": 1}, {"why": 1}, 1, 1)
    with pytest.raises(AssertionError, match="process of b in generation 2"):
        count(1, 2, 9, 3, 4, 5)
    with pytest.raises(AssertionError, match="process of c in generation 3"):
        count(1, 2, 2, 3, 4, 3)
