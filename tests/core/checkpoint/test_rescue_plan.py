"""Which step a host rescues, and who copies which share."""

import pytest

from ftd.core.checkpoint.rescue import OFFER_S, SLOWER, SLOWEST_COPY, plan_rescue, rescue_timeout


def test_survivors_write_their_own_shares_and_deal_out_the_others():
    plan = plan_rescue({3: 12, 1: 12}, start_step=10, nproc=5)
    assert plan == (12, {3: [3, 0, 4], 1: [1, 2]})


def test_a_trainer_that_is_a_step_behind_copies_nothing():
    assert plan_rescue({0: 11, 1: 12}, start_step=10, nproc=2) == (12, {1: [1, 0]})


@pytest.mark.parametrize("offered", [{}, {0: 10}, {0: 9, 1: 10}])
def test_nothing_is_rescued_unless_a_step_was_gained(offered):
    assert plan_rescue(offered, start_step=10, nproc=2) is None


def test_the_timeout_follows_the_slowest_snapshot_or_else_the_size():
    assert rescue_timeout(5, snapshot_s=2, size=1) == 5 + OFFER_S + SLOWER * 2
    assert rescue_timeout(5, snapshot_s=0, size=int(3 * SLOWEST_COPY)) == 5 + OFFER_S + SLOWER * 3
