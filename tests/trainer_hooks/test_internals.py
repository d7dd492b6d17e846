"""Each private name of torch and CPython still does what the hooks rely on it for."""

import io
import multiprocessing
import os
import pdb
import random
import signal
import sys
import textwrap
import threading
import time
from contextlib import nullcontext
from importlib import import_module
from itertools import islice
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ftd.protocol.internals import is_dataloader_forking
from tests.private_names import private_uses
from trainer_hooks import internals


def test_no_other_module_uses_a_private_name():
    package = Path(internals.__file__).parent
    allowed = [*package.rglob("internals.py"), *package.rglob("internals/*.py")]
    assert private_uses(package, *allowed) == []


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_worker_can_pass_for_the_trainer():
    def collate(samples):
        with internals.outside_worker():
            inside = torch.utils.data.get_worker_info()
        return inside, torch.utils.data.get_worker_info().id

    assert list(DataLoader([0], num_workers=1, collate_fn=collate)) == [(None, 0)]


def test_a_version_rises_with_a_change_in_place_and_not_with_a_read():
    tensor = torch.zeros(3)
    before = internals.version(tensor), internals.versions([tensor])
    tensor.sum()
    assert (internals.version(tensor), internals.versions([tensor])) == before
    tensor[1:].add_(1)
    assert internals.version(tensor) > before[0] and internals.versions([tensor]) > before[1]


def test_a_dtensor_gives_its_own_shard_and_can_be_made_around_another(group):
    mesh = init_device_mesh("cpu", (1,))
    tensor = distribute_tensor(torch.zeros(4), mesh, [Shard(0)])
    assert internals.is_dtensor(tensor) and not internals.is_dtensor(torch.zeros(4))
    shard, before = internals.local_data(tensor), internals.version(tensor)
    assert shard is internals.local_shard(tensor) and type(shard) is torch.Tensor
    shard += 1
    assert tensor.full_tensor().tolist() == [1] * 4 and internals.version(tensor) > before

    wrapped = internals.wrap_shard(shard, mesh, [Shard(0)], torch.Size([4]), (1,))
    assert internals.local_data(wrapped) is shard and wrapped.placements == (Shard(0),)
    placements = Shard(0), _StridedShard(0, split_factor=2)
    assert tuple(type(each).__name__ for each in placements) == internals.SHARD_PLACEMENTS


def test_storage_is_shared_only_while_an_alias_lives():
    tensor = torch.zeros(4)
    assert not internals.shares_storage(tensor)
    alias = tensor.detach()
    assert internals.shares_storage(tensor) and internals.shares_storage(alias)
    del alias
    assert not internals.shares_storage(tensor)


def test_tensors_of_mixed_types_are_cloned_and_copied_at_once():
    originals = [nn.Parameter(torch.ones(2)), torch.tensor(3)]
    clones = internals.clone_all(originals)
    internals.copy_all(originals, [torch.zeros(2), torch.tensor(0)])
    assert [tensor.tolist() for tensor in originals] == [[0, 0], 0]
    assert [tensor.tolist() for tensor in clones] == [[1, 1], 3]
    assert internals.clone_all([]) == [] and internals.copy_all([], []) is None


def test_raw_memory_follows_its_tensor():
    tensor = torch.zeros(3, dtype=torch.uint8)
    memory = internals.memory_at(tensor.data_ptr() + 1, 2)
    tensor[2] = 7
    assert memory.raw == b"\0\7"


def test_a_modules_tables_are_live_and_keep_none_and_repeats():
    layer = nn.Linear(1, 1, bias=False)
    buffers = internals.buffer_table(layer)
    layer.register_buffer("unset", None)
    assert buffers == {"unset": None}
    assert internals.parameter_table(layer) == {"weight": layer.weight, "bias": None}
    assert internals.child_table(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_the_names_that_show_in_keys():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    inner = Extra()
    assert inner.state_dict() == {internals.EXTRA_STATE: 1}
    assert dict(checkpoint_wrapper(inner).named_children()) == {internals.CHECKPOINT_WRAPPED: inner}
    compiled = torch.compile(inner, backend="eager")
    assert dict(compiled.named_children()) == {internals.compiled_child(compiled): inner}
    assert internals.compiled_child(inner) is None


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
def test_each_kind_of_state_dict_hook_is_seen(method, when):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with getattr(optimizer, f"register_{method}_{when}_hook")(print):
        assert internals.has_state_dict_hooks(optimizer)
    assert not internals.has_state_dict_hooks(optimizer)


def test_a_schedulers_count_is_one_more_than_its_steps():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    scheduler.step()
    assert internals.scheduler_step_count(scheduler) == 2


def test_a_scalers_clone_keeps_the_state_that_it_had():
    weight = nn.Parameter(torch.ones(1))
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step():
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.SGD([weight]))
        scaler.update()

    step()
    assert internals.clone_cuda_scaler(scaler) is None
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        clone = internals.clone_cuda_scaler(scaler)
    before = scaler.state_dict()
    step()
    assert clone.state_dict() == before != scaler.state_dict()


def test_a_loaders_workers_are_told_at_the_fork_and_can_be_stopped(monkeypatch):
    seen, fork = [], os.fork
    monkeypatch.setattr("os.fork", lambda: seen.append(is_dataloader_forking()) or fork())
    others = set(multiprocessing.active_children())
    loader = DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda _: is_dataloader_forking(),
    )
    batches = iter(loader)
    (worker,) = set(multiprocessing.active_children()) - others
    assert seen == [True] and not is_dataloader_forking()
    assert next(batches) is False  # what a worker forks is no worker
    internals.stop_workers(batches)
    assert not worker.is_alive()


def test_compiled_code_does_not_trace_an_uncompiled_hook():
    torch.optim.SGD([torch.zeros(1)])  # imports Dynamo
    seen = []

    def hook():
        seen.append(torch.compiler.is_compiling())

    def step(tensor, hook):
        hook()
        return tensor + 1

    for each in (hook, internals.uncompiled(hook)):
        torch.compile(step, backend="eager")(torch.ones(1), each)
    assert seen == [True, False]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_callback_runs_after_its_pass_and_knows_if_that_is_nested(is_nested):
    weight, seen = torch.ones(1, requires_grad=True), []

    def hook(gradient):
        assert internals.in_backward() and internals.in_autograd_node()
        internals.queue_after_backward(
            lambda: seen.append((weight.grad.item(), internals.in_autograd_node()))
        )

    weight.register_hook(hook)
    data = torch.full([1], 2.0, requires_grad=True)
    loss = checkpoint(weight.mul, data, use_reentrant=True) if is_nested else weight * data
    loss.backward()
    assert seen == [(2, is_nested)]
    assert not internals.in_backward()


def test_every_function_that_waits_can_be_wrapped(group):
    for module, owner, names in internals.STREAM_WAITS:
        kind = getattr(import_module(module), owner)
        assert {internals.current_name(kind, name) for name in names} <= set(vars(kind))
    assert callable(vars(dist)[internals.BUFFER_BROADCAST])


def test_ddp_broadcasts_its_buffers_through_the_function_that_is_wrapped(group):
    model, name = DistributedDataParallel(nn.BatchNorm1d(1)), internals.BUFFER_BROADCAST
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as broadcast:
        model(torch.ones(2, 1))
    assert broadcast.called


def test_ddps_broadcast_of_a_buffer_leaves_its_version(group):
    internals.keep_versions_through_broadcasts()
    model = DistributedDataParallel(nn.BatchNorm1d(1).eval())
    mean = model.module.running_mean
    before = internals.version(mean)
    with mock.patch.object(dist, internals.BUFFER_BROADCAST, lambda *_: mean.fill_(3)):
        model(torch.ones(2, 1))
    assert (mean.item(), internals.version(mean)) == (3, before)


def test_groups_are_listed_and_count_their_own_collectives(group):
    other = dist.new_group([0])
    assert internals.process_groups() == [(each, each.group_name) for each in (group, other)]
    before = [internals.collectives_begun(each) for each in (group, other)]
    dist.all_reduce(torch.ones(1), group=other)
    assert [internals.collectives_begun(g) for g in (group, other)] == [before[0], before[1] + 1]
    assert internals.collectives_begun(dist.ProcessGroup(0, 1)) is None


def test_ddp_shows_when_it_does_not_average(group):
    model = DistributedDataParallel(nn.Linear(1, 1))
    with model.no_sync():
        model(torch.ones(1)).backward()
    assert internals.skips_averaging(model)
    model(torch.ones(1)).backward()
    assert not internals.skips_averaging(model)
    state = local_sgd.PostLocalSGDState(group, group, start_localSGD_iter=1)
    model.register_comm_hook(state, local_sgd.post_localSGD_hook)
    assert internals.skips_averaging(model)


def test_frames_give_a_threads_stack_and_variables():
    def callee():
        return internals.get_frame(1), internals.current_frames()[threading.get_ident()]

    caller, innermost = callee()
    assert internals.frame_variables(caller)["callee"] is callee
    stack = [(file, function) for file, _, function in internals.call_stack(innermost)]
    assert stack[1:3] == [(__file__, "callee"), (__file__, caller.f_code.co_name)]


def test_a_debuggers_prompt_is_seen():
    seen = []

    class Person(io.StringIO):
        def readline(self):
            seen.append(internals.is_at_prompt(internals.get_frame()))
            return "continue\n"

    trace = sys.gettrace()
    pdb.Pdb(stdin=Person(), stdout=io.StringIO(), nosigint=True, readrc=False).run("pass")
    sys.settrace(trace)
    assert seen == [True] and not internals.is_at_prompt(internals.get_frame())


def test_a_thread_in_autograds_own_work_is_at_no_instruction(monkeypatch):
    stacks, weight = [], torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: stacks.extend((internals.get_frame(), internals.get_frame(1))))
    weight.sum().backward()
    in_hook, in_engine = stacks
    monkeypatch.setattr(internals, "current_frames", lambda: {1: in_hook, 2: in_engine})
    assert [internals.current_instruction(n) is None for n in (1, 2, 3)] == [False, True, True]


def progress_bar(steps):
    with nullcontext():
        for step in steps:
            try:
                yield step
            finally:
                pass


def delegating(steps):
    yield from steps


def failing():
    yield
    raise KeyError


def closings(source, wrap=iter):
    """Runs the body of a function. Returns what its generator saw, and whether it raised."""
    seen = []

    def steps():
        try:
            yield from range(100)
        except GeneratorExit:
            seen.append(internals.is_unwinding())
            raise

    script = {
        "steps": lambda: wrap(steps()),
        "x": None,
        "islice": islice,
        "signal": signal,
        **globals(),
    }
    exec(f"def train():\n{textwrap.indent(source, ' ')}", script)
    try:
        script["train"]()
    except (Exception, KeyboardInterrupt):
        return seen, True
    return seen, False


LEAVING = ["break", "return", "return [x]", "with nullcontext(): break", "for _ in 'a': return"]
RAISING = [
    *("raise KeyError", "raise", "assert x", "{}[0]", "x[1:2]", "1 / 0", "int('x')", "int(*x)"),
    *("x.absent", "absent", "a, b = x", "a, b = [1]", "a, *b = x", "1 in x", "x < 1", "-x", "+x"),
    *("~x", "[*x]", "{*x}", "{**x}", "dict(**x)", "{[]}", "{[]: 1}", "f'{x:d}'", "import absent"),
    *("from os import absent", "x.a = 1", "x[0] = 1", "x[1:] = []", "del x.a", "del x[0]"),
    *("a = 1; del a; del a", "with x: pass", "with nullcontext(): -x", "for _ in x: pass"),
    *("for _ in failing(): pass", "for _ in map(int, 'x'): pass", "[a for a in failing()]"),
    *("if torch.ones(2): pass", "not torch.ones(2)", "torch.ones(2) or x", "class A(1): pass"),
    "while True: signal.raise_signal(signal.SIGINT)",
]


@pytest.mark.parametrize("wrap", [iter, lambda s: (step for step in s), progress_bar, delegating])
@pytest.mark.parametrize("body", LEAVING + RAISING)
def test_a_generator_tells_an_exception_from_a_break(wrap, body):
    raises = body in RAISING
    assert closings(f"for _ in steps():\n {body}", wrap) == ([raises], raises)


@pytest.mark.parametrize("body", ["break", "-x", "with nullcontext(): -x", "for _ in failing(): x"])
def test_the_loop_may_be_in_a_generator_of_the_scripts(body):
    source = f"def losses():\n for _ in steps():\n  yield\n  {body}\nfor _ in losses(): pass"
    raises = body != "break"
    assert closings(source) == ([raises], raises)


@pytest.mark.parametrize(
    "source",
    [
        "for _ in islice(steps(), 50): pass",
        "for _ in zip('ab', steps()): pass",
        "held = steps(); next(held); held = None",
        "held = steps(); next(held); del held",
        "held = [steps()]; next(held[0]); held[0] = None",
        "train.held = steps(); next(train.held); train.held = None",
        # An earlier exception, at another instruction.
        "try: -x\nexcept TypeError as e: kept = e\nfor _ in islice(steps(), 1): pass",
    ],
)
def test_dropping_the_generator_in_other_ways_is_no_exception(source):
    assert closings(source) == ([False], False)


def test_a_raw_thread_runs():
    done = threading.Event()
    internals.start_raw_thread(done.set, ())
    assert done.wait(60)


def test_no_python_code_runs_while_the_gil_is_held():
    counts, done = [0], threading.Event()

    def spin():
        while not done.is_set():
            counts[0] += 1

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        # With the count for a clock, the result is how far the other thread got meanwhile.
        with mock.patch.object(time, "clock_gettime", counts.__getitem__):
            assert [internals.cpu_time_without_gil(0) for _ in range(20)] == [0] * 20
    finally:
        done.set()
        thread.join()
    assert internals.cpu_time_without_gil(time.CLOCK_MONOTONIC) >= 0.001


def test_the_rng_reader_changes_exactly_when_the_state_does():
    read, state = internals.python_rng_reader(), random.getstate()
    readings = [read()]
    # The second Gaussian only uses up a spare one, and leaves the words as they are.
    for draw in (random.random, random.gauss, random.gauss, random.seed):
        draw()
        assert read() == read() and read() not in readings
        readings.append(read())
    random.setstate(state)
    assert read() == readings[0]


def test_a_scaler_can_unscale_again_after_its_step_is_abandoned():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD([weight])
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(optimizer)
        internals.abandon_scaler_step(scaler)
        assert (weight.grad.item(), scaler.get_scale()) == (1, 4)
