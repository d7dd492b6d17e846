"""Snapshots of state on the device: what waits for what, and what is pinned."""

import threading
from contextlib import closing

import pytest
import torch
from torch import nn

from tests.trainer_hooks.cuda.support import (
    backward,
    begin,
    cuda_state,
    each_optimizer,
    on_host,
    restored,
    step,
    warmed_up,
)
from tests.trainer_hooks.state.support import (
    ALONE,
    Holder,
    assert_same,
    new_buffer,
    restore,
    save,
    take,
    write_rescued,
)
from trainer_hooks.state import Place, Snapshotter, TornCapture
from trainer_hooks.state.snapshot import staging
from trainer_hooks.state.tensors import devices


def after_a_step(state, **options):
    """A snapshotter that has seen an optimizer step, and so copies in the background."""
    snapshotter = Snapshotter(state, ALONE, **options)
    step(state)
    snapshotter.boundary(1)
    take(snapshotter)  # pins, which on a card waits for every stream
    return closing(snapshotter)


@each_optimizer
def test_training_continues_with_state_on_the_right_devices(hold, optimizer):
    first = warmed_up(optimizer)
    source = save(first)
    step(first)
    second = restore(cuda_state(optimizer), source)
    step(second)
    assert_same(on_host(second), on_host(first))
    steps = [next(iter(s["optimizer"].state.values()))["step"] for s in (first, second)]
    assert steps[0].device == steps[1].device


def test_tensors_of_any_size_and_layout_pass_through_the_pinned_buffers(hold):
    def values():
        noise = torch.randn(3, 200, 100, device="cuda")
        kinds = [torch.bfloat16, torch.float64, torch.int8, torch.bool, torch.complex64]
        views = [noise.permute(2, 0, 1), noise[:, ::2], noise[0, 0, 0], noise[:0], noise[0, 0, :7]]
        return [noise, *views, *(noise[1, :-1, :-1].to(kind) for kind in kinds)]

    state = {"model": nn.Linear(2, 2).cuda(), "values": Holder(values())}
    again = restore({"model": nn.Linear(2, 2).cuda(), "values": Holder()}, save(state))
    assert_same(on_host(again), on_host(state))


@each_optimizer
def test_only_the_optimizer_waits_for_the_background_copy(hold, optimizer):
    state = warmed_up(optimizer)
    with after_a_step(state) as snapshotter:
        assert snapshotter.device is not None and not snapshotter.can_rescue
        expected = on_host(state)
        release = hold(side := snapshotter.copier.staging.stream)
        finish = begin(snapshotter)
        backward(state)
        torch.cuda.current_stream().synchronize()
        assert not side.record_event().query()
        threading.Timer(0.2, release).start()
        state["optimizer"].step()
        assert_same(restored(cuda_state(optimizer), finish()), expected)


def test_a_closure_runs_beside_the_background_copy_and_the_update_waits(hold):
    state = warmed_up()
    with after_a_step(state) as snapshotter:
        expected = on_host(state)
        release = hold(side := snapshotter.copier.staging.stream)
        finish = begin(snapshotter)

        def closure():
            backward(state)
            torch.cuda.current_stream().synchronize()
            assert not side.record_event().query()
            threading.Timer(0.2, release).start()

        state["optimizer"].step(closure)
        assert_same(restored(cuda_state(), finish()), expected)


def test_a_snapshot_follows_the_work_that_is_queued(hold):
    state = warmed_up()
    with after_a_step(state) as snapshotter:
        release = hold(torch.cuda.current_stream())
        step(state)
        snapshotter.boundary(2)
        finish = begin(snapshotter)
        threading.Timer(0.2, release).start()
        assert_same(restored(cuda_state(), finish()), on_host(state))


@pytest.mark.parametrize("way", [torch.Tensor.detach, lambda t: t.data], ids=["seen", "data"])
def test_a_change_before_the_optimizer_voids_one_snapshot_only(hold, way):
    state = warmed_up()

    def clip():
        for weight in state["model"].parameters():
            way(weight).mul_(0.5)
        torch.cuda.current_stream().synchronize()

    with after_a_step(state) as snapshotter:
        release = hold(snapshotter.copier.staging.stream)
        finish = begin(snapshotter)
        clip()
        release()
        with pytest.raises(TornCapture, match=r"model\.\d\.\w+ changed outside optimizer.step"):
            finish()
        step(state)
        snapshotter.boundary(2)
        expected = on_host(state)
        threading.Timer(0.2, hold(snapshotter.copier.staging.stream)).start()
        finish = begin(snapshotter)
        clip()
        assert_same(restored(cuda_state(), finish()), expected)


def test_ranks_agree_on_digests_unless_a_bit_differs_and_so_does_a_rescue(hold):
    state = {"model": nn.Linear(600, 600).cuda()}

    def digests(rank):
        with closing(Snapshotter(state, Place(rank, 2, 0, 1), rescue=True)) as snapshotter:
            snapshotter.boundary(0)
            taken = take(snapshotter).digests
            assert write_rescued(snapshotter.freeze(10)).digests == taken
            return [(digest.section, digest.value) for digest in taken.assumed]

    assert digests(0) == (before := digests(1))
    state["model"].weight.detach().view(torch.int32)[300, 7].bitwise_xor_(1)
    assert digests(1) != before


def test_little_is_pinned_and_only_for_a_snapshot(model):
    state = {"model": nn.Linear(600, 600).cuda()}
    source = save(state)
    assert (
        0
        < model.pinned
        <= staging.THREADS * staging.LOAD_BYTES
        < len(max(source.files.values(), key=len))
    )
    model.pinned = 0
    with closing(Snapshotter(state, ALONE, rescue=True)) as snapshotter:
        snapshotter.restore(source)
        snapshotter.boundary(1)
        assert write_rescued(snapshotter.freeze(10))
    assert model.pinned == 0


@pytest.mark.parametrize("buffers", [0, 1])
def test_a_failed_pin_is_said_and_snapshots_go_on(model, buffers):
    model.pin_limit, model.bytes_a_second = buffers * staging.LOAD_BYTES, 1e7
    state, said = {"model": nn.Linear(300, 300).cuda()}, set()
    with closing(Snapshotter(state, ALONE, notify=lambda _, text: said.add(text))) as snapshotter:
        source = take(snapshotter)
    assert_same(restored({"model": nn.Linear(300, 300).cuda()}, source), on_host(state))
    (notice,) = said
    assert notice.startswith("cannot pin host memory (CUDA error 2: out of memory)")


def test_a_dead_device_fails_the_snapshot(model):
    state = warmed_up()
    with after_a_step(state) as snapshotter:
        release = model.hold(snapshotter.copier.staging.stream)
        finish = begin(snapshotter)
        model.error = RuntimeError("uncorrectable ECC error")
        release()
        with pytest.raises(RuntimeError, match="ECC"):
            finish()
        model.error = None


def test_the_cost_includes_what_the_optimizer_waits_for(model):
    state = warmed_up()
    with after_a_step(state) as snapshotter:
        snapshotter.boundary(1)
        torch.cuda.synchronize()
        assert len(snapshotter.copier.costs()) == 1
        step(state)
        snapshotter.boundary(2)
        release = model.hold(snapshotter.copier.staging.stream)
        finish = begin(snapshotter)
        backward(state)
        torch.cuda.current_stream().synchronize()
        assert snapshotter.copier.costs() == []
        threading.Timer(2, release).start()
        state["optimizer"].step()
        finish()
        torch.cuda.synchronize()
        (cost_s,) = snapshotter.copier.costs()
    assert cost_s > 1


def test_a_frozen_base_leaves_the_device_once_for_each_slot(hold):
    state = {**warmed_up(), "base": nn.Linear(200, 200).cuda().requires_grad_(False)}
    slots = [new_buffer(1 << 20) for _ in range(3)]
    with after_a_step(state) as snapshotter:
        for slot in slots:
            begin(snapshotter, slot)()
        source = begin(snapshotter, slots[0])()
        fresh = {**cuda_state(), "base": nn.Linear(200, 200).cuda()}
        assert_same(restored(fresh, source), on_host(state))
        state["base"].weight.data[77, 7] += 1
        with pytest.raises(TornCapture, match=r"base\.weight seemed frozen"):
            begin(snapshotter, slots[1])()
        assert_same(restored(fresh, begin(snapshotter, slots[1])()), on_host(state))


def test_the_numa_node_is_that_of_the_cards_address(model, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
    assert devices.numa_node(0) is None
    (tmp_path / "ffff:1b:00.0").mkdir()
    for text, node in [("1\n", 1), ("0\n", 0), ("-1\n", None)]:
        (tmp_path / "ffff:1b:00.0/numa_node").write_text(text)
        assert devices.numa_node(0) == node
