import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_hooks.data.sampling import BatchSchedule, Position, Share, shuffled


@pytest.mark.parametrize("length", [1, 2, 101, 4096, 4097, 8192, 8193, 50_001])
def test_order_is_a_permutation_that_can_be_entered_anywhere(length):
    order = shuffled(length, 3, 1, 0, length)
    assert sorted(order) == list(range(length))
    assert shuffled(length, 3, 1, length // 3, length // 2) == order[length // 3 : length // 2]


def test_order_is_the_one_that_existing_checkpoints_point_into():
    assert shuffled(101, 0, 0, 0, 6) == [85, 73, 100, 3, 46, 84]
    far = 10**11
    assert shuffled(10**12, 7, 3, far, far + 3) == [96719181758, 354959061743, 107770181455]


@pytest.mark.parametrize("length", [4000, 5000, 70_000])
def test_order_is_unrelated_to_position_neighbours_epoch_and_seed(length):
    order = shuffled(length, 0, 0, 0, length)
    others = [range(length), np.roll(order, 1)]
    others += [shuffled(length, seed, epoch, 0, length) for seed, epoch in [(0, 1), (1, 0)]]
    for other in others:
        assert abs(np.corrcoef(order, other)[0, 1]) < 4 / length**0.5


@settings(max_examples=500, deadline=None)
@given(
    samples=st.integers(1, 70),
    short_by=st.integers(0, 70),
    micro_batch=st.none() | st.integers(1, 20),
    ranks=st.integers(1, 9),
)
def test_ranks_split_a_step_exactly_and_evenly(samples, short_by, micro_batch, ranks):
    global_batch = samples + short_by
    schedule = BatchSchedule(5 + samples, global_batch, micro_batch, 0, True, False)
    shares = [schedule.pieces(Position(0, 5), Share(rank, ranks)) for rank in range(ranks)]
    limit = micro_batch or -(-global_batch // ranks)
    assert {len(share) for share in shares} == {-(-samples // (limit * ranks))}

    pieces = [piece for share in shares for piece in share]
    real = [range(start, stop) for start, stop, padding in pieces if not padding]
    assert sorted(at for span in real for at in span) == list(range(5, 5 + samples))
    assert all(5 <= start < stop <= 5 + samples for start, stop, _ in pieces)

    sizes = [stop - start for start, stop, _ in pieces]
    assert max(sizes) <= limit
    assert max(sizes) - min(sizes) <= 1
    if limit > 1 and samples > 1:
        assert sizes.count(1) == (samples % 2 if limit == 2 else 0)


@pytest.mark.parametrize(("global_batch", "micro_batch"), [(1000, 64), (9001, None)])
def test_requests_follow_the_order_across_windows_and_epochs(global_batch, micro_batch):
    schedule = BatchSchedule(10_007, global_batch, micro_batch, 4, True, False)
    requests = schedule.requests(Position(0, 0), Share(0, 1))
    for epoch in range(2):
        seen = []
        while len(seen) < 10_007:
            request = next(requests)
            assert request.epoch == epoch
            seen += request.indices
        assert seen == shuffled(10_007, 4, epoch, 0, 10_007)
