"""The waits of a job with `--in-place`, which follow what a verdict would cost it."""

import pytest

from ftd.core.detection.hang_suspects import awaited_ranks, find_suspects, is_borne_out
from ftd.core.detection.hangs import HangWatch
from ftd.core.job.status import job_status
from ftd.core.timing import Pace
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.in_place import Fitness, Parked
from ftd.protocol.job.peers import Report
from ftd.protocol.job.progress import Progress, StallSample
from ftd.protocol.records import Generation, JobState, Member, StackGroup
from ftd.protocol.stacks import IN_KERNEL, IN_LAUNCH, STOPPED
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script


def training(names="abc", nnodes=(2, 3), until_step=12, *, script=None, **settings):
    script = Script(**{"step_s": 0.25, "start_s": 12, **(script or {})})
    return Cluster.training(names, nnodes, until_step, script=script, in_place=True, **settings)


def pauses(seconds_by_step, host="c"):
    return lambda t: seconds_by_step.get(t.step, 0) * (t.name == host)


def judged(cluster, host, **how):
    """Hangs the host. Returns the seconds until another's trainers are told to park or to stop."""
    began, witness = cluster.now, cluster["b" if host == "a" else "a"].job
    cluster[host].hang(**how)
    cluster.run_until(lambda: (d := witness.directive) and (d.park or d.stop), within=130)
    return cluster.now - began


@pytest.mark.parametrize(("host", "holding_gil"), [("c", False), ("a", True)])
def test_a_rank_that_the_others_wait_for_costs_under_four_seconds(host, holding_gil):
    cluster = training(script={"step_s": 0.05, "start_s": 4})
    cluster[host].hang(holding_gil)
    cluster.trains_on(set("abc") - {host}, within=3.8)
    [cause] = cluster.generation.causes
    assert (cause.kind, cause.host, cluster.generation.path) == ("hung", host, "carried_on")
    assert "the limit is 3 s, as the others wait for one host" in cause.evidence[0]
    assert cause.stacks[0].ranks == cause.ranks


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"script": {"step_s": 1}}, 4),
        ({"script": {"step_s": 2}}, 6),
        ({"script": {"blocks_in": lambda t: "synchronize"}}, 3),
        ({"script": {"extra_s": pauses({5: 4})}}, 8),
        ({"until_step": 4}, 12),
        ({"hang_timeout": 7}, 7),
        ({"max_restarts": 0}, 12),
        ({"script": {"fitness": lambda t: Fitness("no" * (t.name == "b"))}}, 12),
        # Everybody would wait for a set-up.
        ({"nnodes": (3, 3), "script": {"start_s": 6}}, 6),
        ({"script": {"sharded": True}}, 12),
        ({"script": {"fitness": lambda t: Fitness(pinned=3)}}, 12),
    ],
)
def test_the_limit_follows_the_pace_and_the_cost_of_a_wrong_verdict(options, limit):
    assert limit - 0.3 < judged(training(**options), "c") < limit + 1


def test_only_a_spare_that_has_done_its_set_up_makes_a_needed_host_cheap():
    for waited_s, state, limit in ((2, "setting_up", 12), (14, "ready", 3)):
        cluster = training(nnodes=(3, 3))
        cluster.add("d", warm_s=0)
        cluster.script.extra_start_s = lambda t: 30 * (waited_s == 2)  # noqa: B023
        cluster.run(waited_s)
        status = job_status(cluster["b"].job).in_place
        assert status.possible and [(g.state, g.hosts) for g in status.standbys] == [
            (state, ("d",))
        ]
        assert limit - 0.3 < judged(cluster, "c") < limit + 1


def test_rank_0_is_cheap_only_if_the_script_follows_its_rank():
    assert judged(training(script={"fitness": lambda t: Fitness()}), "a") > 12


@pytest.mark.parametrize(
    "script",
    [
        {"extra_s": pauses({14: 12}), "works": True},
        {"extra_s": pauses({14: 12}), "phase": lambda t: "eval" * (t.step == 14)},
        {"extra_s": lambda t: 8 * (t.step == 14 and t.name != "a")},
        {"extra_s": pauses({14: 2.4, 16: 4, 18: 7})},
    ],
    ids=["work", "a phase", "several hosts", "pauses that grow"],
)
def test_a_long_step_is_no_hang(script):
    cluster = training(script=script)
    cluster.run_until(lambda: cluster.step > 20, within=20)
    assert cluster.causes == []


def test_a_joiners_first_step_may_be_long():
    cluster = training("ab", script={"start_s": 1})
    cluster.script.extra_s = lambda t: 20 * (t.name == "c" and t.step == t.generation.start_step)
    cluster.add("c")
    cluster.trains_on("abc", within=30)
    assert cluster.causes == [("joined", "c")]


def test_a_host_that_sleeps_now_and_then_is_judged_once_and_then_cleared():
    cluster = training(script={"start_s": 1, "extra_s": pauses({15: 6, 60: 6, 65: 8})})
    cluster.run_until(lambda: cluster.step == 70, within=40)
    assert cluster.causes == [("hung", "c"), ("joined", "c")]
    cluster["c"].hang()
    cluster.trains_on("ab", within=14)
    assert [cause.kind for cause in cluster.generation.causes] == ["hung"]


def test_hangs_on_one_host_after_another_double_the_limit():
    cluster, took = training("abcde", (2, 5), script={"start_s": 16}), []
    for host, left in (("e", "abcd"), ("d", "abc"), ("c", "ab")):
        took.append(int(judged(cluster, host) + 0.3))
        cluster.trains_on(left, within=1)
        cluster.run(1)
    assert took == [3, 3, 6]


@pytest.mark.parametrize(("fitness", "goes"), [(Fitness(), True), (Fitness(pinned=3), False)])
def test_a_straggler_goes_once_it_has_cost_as_much_as_its_ejection(fitness, goes):
    cluster = training(script={"step_s": 0.05, "fitness": lambda t: fitness})
    cluster["c"].slowdown = 5
    assert cluster.reaches(lambda: cluster.causes, within=12) == goes


def test_work_that_begins_just_before_the_limit_is_heard_of_in_time():
    cluster = training(script={"start_s": 1, "extra_s": pauses({14: 6})})
    cluster.run_until(lambda: cluster["c"].facts.stacks, within=5)
    cluster["c"].trainers.report(urgent=True, work=1)
    cluster["c"].trainers.is_working = True
    cluster.run_until(lambda: cluster.step > 15, within=6)
    assert cluster.causes == []


@pytest.mark.parametrize("victim", "ac")
def test_a_frozen_host_goes_sooner_and_cools_down_for_less_than_a_set_up(victim):
    cluster = training(script={"step_s": 0.05, "start_s": 3})
    cluster.run(0.5)
    cluster[victim].freeze()
    cluster.run(1.2)
    cluster[victim].thaw()
    cluster.run(1.5)
    assert cluster.causes == []
    cluster[victim].freeze()
    cluster.trains_on(set("abc") - {victim}, within=1.7)
    cluster[victim].thaw()
    cluster.run_until(lambda: "cooling down for 2 s" in cluster[victim].orders.note, within=2)


def test_a_parked_job_has_not_hung():
    member = Member("a", "a#0", ("a", 0), 1)
    watch = HangWatch(Generation(1, (member,), True, ()), JobState("id", "job"), 0)
    report = Report(member, 0, 1, HostFacts(attached=True), Progress(parked=Parked(0)))
    assert all(watch.update([report], Pace(0.05), now) > 0 for now in (0, 5000))


def samples(*ranks):
    """Each rank is what it waits for and the collectives that it has begun, or None if silent."""
    return {r: StallSample(r, (("0", s[1]),), "", s[0]) for r, s in enumerate(ranks) if s}


@pytest.mark.parametrize(
    ("ranks", "awaited"),
    [
        ([("barrier", 5), ("nothing", 4)], {1}),
        ([("peers", 5), None], {1}),
        ([("device", 5), ("nothing", 4)], {1}),
        ([("device", 5), ("nothing", 5)], set()),
        ([("peers", 4), ("nothing", 5)], set()),
        ([("peers", 5), ("nothing", 4), ("", 4)], set()),
        ([("peers", 5), ("peers", 4)], set()),
        ([("nothing", 4), None], set()),
    ],
)
def test_the_samples_must_show_who_waits_for_whom(ranks, awaited):
    assert awaited_ranks(range(len(ranks)), samples(*ranks)) == awaited


@pytest.mark.parametrize(
    ("rank", "note", "silent", "holds"),
    [
        (1, STOPPED, set(), True),
        (1, IN_KERNEL, set(), False),
        (1, IN_LAUNCH, set(), False),
        (2, IN_LAUNCH, {2}, True),
        (2, "", {2}, False),
        (2, STOPPED, set(), False),
    ],
)
def test_the_stacks_must_bear_the_samples_out(rank, note, silent, holds):
    assert is_borne_out({1}, silent, [StackGroup((rank,), (), note)]) == holds


def test_a_rank_at_the_barrier_is_not_blamed_for_its_count_or_its_stack():
    seen = samples(("barrier", 4), ("peers", 5), ("peers", 5))
    stacks = [StackGroup((0,), ("commit",)), StackGroup((1, 2), ("wait",))]
    assert find_suspects(range(3), (), seen, stacks).ranks == set()
