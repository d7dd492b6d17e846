"""ElasticStream on several ranks, against one process."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.trainer_hooks.data.stream_scenarios import CASES, RANKS, count_tokens, record


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run(
        [sys.executable, "-m", "tests.trainer_hooks.data.stream_scenarios", folder],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        check=True,
    )
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(RANKS)]


def by_step(ranks, case):
    """Yields the pairs and the state of each rank that took part in a step."""
    for step in range(len(ranks[-1][case])):
        yield [findings[case][step] for findings in ranks if step < len(findings[case])]


def shares(ranks_pairs, tokens):
    """Returns what each token counts for in the averaged gradient, by sample."""
    return {
        str(sample): weight / len(ranks_pairs) / tokens(batch)
        for pairs in ranks_pairs
        for batch, weight in pairs
        for sample in batch
        if weight and tokens([sample])
    }


@pytest.mark.parametrize("case", [*CASES, "other_workers"])
def test_each_step_has_the_samples_weights_and_state_of_one_process(ranks, case):
    def tokens(batch):
        return count_tokens(torch.tensor(batch)).item() if case == "tokens" else len(batch)

    alone = record(CASES.get(case, CASES["uneven"])())
    for (pairs, state), parts in zip(alone, by_step(ranks, case), strict=True):
        ranks_pairs, states = zip(*parts, strict=True)
        assert shares(ranks_pairs, tokens) == pytest.approx(shares([pairs], tokens))
        assert sum(w for p in ranks_pairs for _, w in p) in (0, pytest.approx(len(parts)))
        assert len(set(map(len, ranks_pairs))) == 1
        assert all(tokens(batch) for pairs in ranks_pairs for batch, _ in pairs)
        assert all(other == state for other in states)


def test_one_stream_is_spread_over_all_ranks(ranks):
    for parts in list(by_step(ranks, "one_stream"))[:-1]:
        taken = [sum(len(batch) for batch, weight in pairs if weight) for pairs, _ in parts]
        assert sum(taken) == 12 and max(taken) - min(taken) <= 2


def test_ranks_that_differ_are_refused_on_all(ranks):
    for findings in ranks:
        assert "seed=0 on rank 0 but seed=1 on rank 1" in findings["own_seed"]
        assert "give every rank the whole dataset" in findings["own_shard"]


def test_reading_for_other_ranks_is_not_slowness(ranks):
    assert ranks[0]["excused"] == [4, 0]
