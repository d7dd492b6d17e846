from ftd.core import timing
from ftd.core.detection.stragglers import Stragglers
from ftd.core.job.status import job_status
from ftd.protocol.job.progress import Timing
from ftd.protocol.records import Noticed
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script


def training(names="abcd", nnodes=(2, 4), **settings):
    script = Script(step_s=0.05, jitter=0.03)
    return Cluster.training(names, nnodes, script=script, until_step=60, **settings)


def alerts(cluster):
    return {alert.host: alert.detail for alert in job_status(cluster["a"].job).alerts}


def test_a_host_five_times_slower_is_ejected_within_fifteen_seconds_and_stays_out():
    cluster = training()
    cluster["c"].slowdown = 5
    cluster.trains_on("abd", within=15)
    assert (cluster.causes, cluster.steps_lost) == ([("straggler", "c")], 0)
    cluster["c"].kill_daemon()
    cluster["c"].start_daemon()
    cluster.run(20)
    assert cluster.members == list("abd")


def test_a_mild_straggler_is_reported_within_a_hundred_steps_and_kept():
    cluster = training()
    cluster["c"].slowdown, began = 1.3, cluster.step
    cluster.run_until(lambda: "c" in alerts(cluster), within=20)
    assert cluster.step - began < 100
    cluster.run(60)
    assert "no faster without it" in alerts(cluster)["c"]
    assert cluster.causes == []
    assert len(cluster.bodies(Noticed)) == 1

    cluster.add("e")
    cluster.trains_on("abde", within=10)


def test_symptoms_on_the_gpus_hasten_the_verdict_and_join_its_evidence():
    cluster = training("abcde", (4, 4))
    slow = cluster[cluster.members[1]]
    slow.slowdown, slow.symptoms = 1.5, "GPU 3 runs at 60% of its clock"
    cluster.trains_on(set("abcde") - {slow.name}, within=20)
    assert cluster.generation.causes[0].evidence[-1] == "GPUs: GPU 3 runs at 60% of its clock"


def test_one_of_two_hosts_goes_only_if_the_other_is_faster_alone():
    cluster = training("ab", (1, 2))
    cluster["b"].slowdown = 1.8
    cluster.run(60)
    assert (list(alerts(cluster)), cluster.causes) == (["b"], [])
    cluster["b"].slowdown = 5
    cluster.trains_on("a", within=60)


def test_the_warn_action_and_the_minimum_eject_nobody():
    for cluster, why in (
        (training(straggler_action="warn"), "warn"),
        (training(nnodes=(4, 4)), "below its minimum"),
    ):
        cluster["c"].slowdown = 5
        cluster.run(40)
        assert why in alerts(cluster)["c"]
        assert cluster.causes == []


def test_hosts_that_slow_together_or_for_a_moment_are_not_accused():
    cluster = training()
    for slow, seconds in (("abcd", 30), ("", 10), ("b", 3), ("", 10), ("c", 3), ("", 10)):
        for name, host in cluster.hosts.items():
            host.slowdown = 5 if name in slow else 1
        cluster.run(seconds)
    assert (cluster.causes, cluster.bodies(Noticed)) == ([], [])


def test_ejecting_one_of_two_equally_slow_hosts_would_gain_nothing():
    cluster = training()
    cluster["b"].slowdown = cluster["c"].slowdown = 5
    cluster.run(40)
    assert (sorted(alerts(cluster)), cluster.causes) == (["b", "c"], [])


def test_slowness_that_follows_a_rank_ejects_one_host_and_no_more(monkeypatch):
    monkeypatch.setattr(timing, "EJECTION_COOLDOWN_S", 30)
    cluster = training(nnodes=(1, 4))
    for _ in range(80):
        for host in cluster.hosts.values():
            host.slowdown = 5 if host.name == cluster.members[0] else 1
        cluster.run(1)
    assert cluster.causes == [("straggler", "a"), ("joined", "a")]
    assert "the script gives it more to do" in alerts(cluster)["b"]


def test_a_host_that_is_given_more_to_do_is_not_slow():
    for load, named in ((200, []), (100, ["h0"])):
        stragglers = Stragglers(0)
        for serial in range(1, 10):
            timings = {f"h{i}": Timing(serial, i, 0.1, 0, 0.05, 0, 0, 100) for i in range(4)}
            timings["h0"] = Timing(serial, 0, 0.1, 0, 0.1, 0, 0, load)
            stragglers.update(timings, serial)
        assert [straggler.host for straggler in stragglers.named] == named


def test_a_host_that_inherits_a_stragglers_rank_is_not_excused_when_it_slows_later():
    cluster = training(nnodes=(1, 4))
    cluster["b"].slowdown = 5
    cluster.trains_on("acd", within=15)
    cluster["b"].kill()
    cluster.run(10)
    cluster["c"].slowdown = 5
    cluster.trains_on("ad", within=15)


def test_time_between_timings_does_not_count_as_being_slow():
    stragglers = Stragglers(0)
    for serial, now in enumerate([1, 40, 41, 42, 43, 44]):
        timings = {f"h{i}": Timing(serial, i, 0.09, 0, 0.05 if i else 0.09, 0, 0) for i in range(4)}
        stragglers.update(timings, now)
    assert not stragglers.named[0].is_persistent(corroborated=False)
