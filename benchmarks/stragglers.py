"""The straggler policy on synthetic runs, and what timing a step costs a real trainer."""

import argparse
import math
import os
import statistics
import tempfile
import time
from collections import Counter
from random import Random

from ftd.core.detection.ejection import CAP_SHARE
from ftd.core.detection.stragglers import Stragglers
from ftd.protocol.job.progress import WINDOW_S, Timing

OWN_S, COMMUNICATION_S = 0.045, 0.005
ROUNDS, ONSET = 48, 6


def windows(random, jitter, pauses, steps, count=400):
    """Returns random factors by which a window's summary misses the true step time."""
    import numpy as np

    from trainer_hooks.monitoring.stopwatch import KEPT_SHARE

    generator = np.random.default_rng(random.getrandbits(32))
    times = generator.lognormal(0, jitter, (count, steps))
    times += (generator.random((count, steps)) < pauses) * generator.exponential(10, (count, steps))
    return np.sort(times)[:, : int(KEPT_SHARE * steps)].mean(axis=1).tolist()


def synthetic_run(seed):
    """Runs the policy on one random job, and counts the hosts that it names and ejects.

    A spare is always ready, which is when the policy is keenest to eject.
    """
    random = Random(seed)
    count = {0: 4, 1: 1250}.get(seed % 100) or round(4 * (1250 / 4) ** random.random())
    hosts = [f"h{number}" for number in range(count)]
    speeds = {host: random.lognormvariate(0, 0.02) for host in hosts}
    slow, factor = random.choice(hosts), random.choice([1, 1.3, 1.3, 1.5, 2, 5])
    steps = max(5, round(WINDOW_S / (OWN_S * factor + COMMUNICATION_S)))
    errors = windows(random, random.uniform(0.02, 0.2), random.uniform(0, 0.03), steps)
    policy, now, outcome = Stragglers(0), 0.0, Counter(runs=1, planted=factor > 1)
    shared, episodes, accused = 1.0, {}, set()
    for serial in range(ROUNDS):
        if random.random() < 0.1:  # all hosts slow down or speed up together
            shared = random.choice([1, 1, 1.5, 3])
        if random.random() < 0.1:  # a neighbour takes one host's CPU for a round or two
            episodes = {
                random.choice(hosts): (serial + random.randint(1, 2), random.uniform(1.3, 3))
            }
        owns = {
            host: OWN_S * shared * speeds[host] * error
            for host, error in zip(hosts, random.choices(errors, k=count), strict=True)
        }
        if factor > 1 and serial >= ONSET:
            owns[slow] *= factor / speeds[slow]
        for host, (until, burden) in episodes.items():
            owns[host] *= burden if serial < until else 1
        step_s = max(owns.values()) + COMMUNICATION_S
        now += max(WINDOW_S, 5 * step_s)
        timings = {h: Timing(serial, 0, step_s, 0, own, 0, 0) for h, own in owns.items()}
        policy.update(timings, now)
        accused.update(straggler.host for straggler in policy.named)
        able = [s for s in policy.named if s.is_persistent(corroborated=False)]
        cap = max(1, int(CAP_SHARE * count))
        if ejected := policy.worth_ejecting(able[:cap], count, lambda hosts: count):
            outcome["ejected"] += sum(s.host == slow and factor > 1 for s in ejected)
            outcome["healthy ejected"] += sum(s.host != slow or factor == 1 for s in ejected)
            break
    outcome["named"] += factor > 1 and slow in accused
    outcome["healthy named"] += len(accused - ({slow} if factor > 1 else set()))
    outcome["hosts"] += count
    return outcome


def timing_cost(parallel, layers=12, repeats=30, steps=20):
    """Seconds added to a step, from blocks of steps with and without the hooks in turn."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from trainer_hooks.monitoring.collective_timer import CollectiveTimer
    from trainer_hooks.monitoring.stopwatch import OTHER, Stopwatch

    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
    if parallel == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for part in (*model, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (1,)))
    batches, stopwatch = [((torch.ones(2, 4), torch.ones(2)), 1.0)], Stopwatch(0, None)
    # A lone rank's FSDP2 skips its collectives, of which it would have three a layer.
    collectives = 3 * layers if parallel == "FSDP2" else 1
    finished = dist.all_reduce(torch.ones(1), async_op=True)

    def block(timed):
        times = []
        for _ in range(steps):
            began = time.perf_counter()
            if timed:
                stopwatch.begin(OTHER)
            for (x, _), _ in stopwatch.timed(batches) if timed else batches:
                model(x).sum().backward()
            for _ in range(collectives):
                finished.wait()
            if timed:
                stopwatch.end()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    differences = []
    for _ in range(repeats):
        with CollectiveTimer(stopwatch, [model], cuda=False):
            timed_s = block(timed=True)
        differences.append(timed_s - block(timed=False))
    return statistics.median(differences)


def show_cost():
    import torch
    import torch._dynamo  # as in any trainer, where it makes the hooks dearer
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        for parallel in ("DDP", "FSDP2"):
            cost = timing_cost(parallel)
            print(
                f"{parallel}: {1e6 * cost:.0f} us a step, {cost / 0.05:.2%} of 50 ms (target 0.5%)"
            )
        dist.destroy_process_group()


def show_policy(runs):
    total = sum(map(synthetic_run, range(runs)), Counter())
    share = total["named"] / total["planted"] if total["planted"] else math.nan
    print(f"{runs} synthetic runs of 4 to 1,250 hosts, {total['hosts']} hosts in all")
    print(f"stragglers named: {total['named']} of {total['planted']}, {share:.1%} (target 99%)")
    print(f"stragglers ejected within {ROUNDS - ONSET} rounds: {total['ejected']}")
    print(f"healthy hosts ejected: {total['healthy ejected']} (target 0)")
    print(f"healthy hosts named at some time: {total['healthy named']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--only", choices=("policy", "cost"))
    args = parser.parse_args()
    if args.only != "cost":
        show_policy(args.runs)
    if args.only != "policy":
        show_cost()
