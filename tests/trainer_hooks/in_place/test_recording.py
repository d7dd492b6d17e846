"""A standby's set-up gets the members' results or says why not, and compiles what they did."""

import enum
import inspect
import re
from collections import OrderedDict, namedtuple
from importlib import import_module
from types import SimpleNamespace

import msgspec
import pytest
import torch

from tests.trainer_hooks.in_place.recording_scenarios import PLAYED, REFUSED
from tests.trainer_hooks.in_place.set_ups import all_outcomes
from trainer_hooks.in_place.internals.callers import WEIGHT_MOVERS
from trainer_hooks.in_place.set_up.arguments import Indescribable, describe, make
from trainer_hooks.in_place.set_up.recording import MIB, bytes_of, digest_of, fill
from trainer_hooks.in_place.set_up.set_up import CannotJoin, SetUp
from trainer_hooks.in_place.world import Collective
from trainer_hooks.state.entries.inventory import Inventory


@pytest.fixture(scope="module")
def outcomes():
    return all_outcomes()


@pytest.mark.parametrize("name", PLAYED)
def test_a_standby_sees_what_the_members_saw(outcomes, name):
    member, standby = outcomes[name]["member"], outcomes[name]["standby"]
    assert "seen" in member and "seen" in standby, outcomes[name]
    assert standby["seen"] == member["seen"]
    assert outcomes[name]["is_passed_on"]


def test_a_sum_from_a_smaller_world_is_mentioned(outcomes):
    assert outcomes["usual"]["standby"]["caveat"] == ""
    assert "world of 1" in outcomes["usual, from a world of one"]["standby"]["caveat"]


@pytest.mark.parametrize("script", REFUSED, ids=lambda script: script.__name__)
def test_a_value_that_may_be_wrong_is_refused_by_its_line(outcomes, script):
    _, call, words, is_known = REFUSED[script]
    outcome = outcomes[f"refused {script.__name__}"]
    refusal = outcome["standby"].get("refusal", "")
    assert re.search(rf"\b{call} at recording_scenarios.py:\d+", refusal), outcome
    assert words in refusal
    assert outcome["member"]["no_joins"] == (refusal if is_known else "")


def test_large_weights_in_the_state_are_neither_copied_nor_hashed(outcomes):
    assert outcomes["costs"]["member"]["seen"] == 0


@pytest.mark.parametrize(("function", "variable"), WEIGHT_MOVERS.items())
def test_torch_moves_weights_where_it_is_thought_to(function, variable):
    module = import_module(function[0])
    owner = getattr(module, "DistributedDataParallel", module) if variable == "self" else module
    assert variable in inspect.signature(getattr(owner, function[1])).parameters


def pretend(size, recorded=None):
    """Returns a `SetUp` in a world that is not there, and a function to make a collective."""
    rank = 0 if recorded is None else size - 1
    world = SimpleNamespace(rank=rank, size=size, observer=None, player=None)
    group = SimpleNamespace(rank=lambda: rank, size=lambda: size)

    def call(name, inputs, outputs):
        (world.observer or world.player)(Collective(name, group, inputs, outputs))

    return SetUp(world, recorded), call


def test_an_all_gather_over_4096_ranks_takes_little_more_than_its_bytes():
    recorded, values = None, torch.arange(4096 * 8).view(4096, 8)
    for table in (values, torch.zeros_like(values)):
        set_up, call = pretend(4096, recorded)
        call("allgather", [table[0].clone()], list(table))
        set_up.ends(Inventory({}))
        recorded = set_up.encode()
    assert torch.equal(table, values)
    assert len(recorded) < values.nbytes + 1000


def test_the_recording_is_bounded_and_keeps_room_for_small_values():
    recorded, large = None, torch.ones(MIB)
    for seed in (torch.tensor(7), torch.tensor(0)):
        set_up, call = pretend(2, recorded)
        for tensor in [*[large] * 8, seed]:
            call("broadcast", [tensor], [tensor])
        set_up.ends(Inventory({}))
        recorded = set_up.encode()
    assert seed == 7 and len(recorded) < 13 * MIB


def test_a_recording_that_cannot_be_read_is_a_reason():
    with pytest.raises(CannotJoin, match="same release"):
        pretend(2, msgspec.msgpack.encode([1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.int64])
def test_tensors_of_any_form_survive_as_bytes(dtype):
    table = torch.arange(12).to(dtype).view(3, 4)
    tensors = [table.t(), table[1, 1], table[:0], table[1:2, 2], torch.ones(1, dtype=torch.uint8)]
    copies = [torch.zeros_like(tensor) for tensor in tensors]
    assert digest_of(copies) != digest_of(tensors)
    fill(copies, bytes_of(tensors))
    assert all(map(torch.equal, copies, tensors)) and digest_of(copies) == digest_of(tensors)


# Warming up

WARMED = ["around_ddp", "inside_ddp", "by_method", "blocks_under_fsdp", "hooked"]


@pytest.mark.parametrize("name", WARMED)
def test_a_joiners_first_steps_compile_nothing(outcomes, name):
    standby = outcomes[name]["standby"]
    warmed, _, after = standby["seen"]["compilations"]
    assert warmed == after and warmed[1] > 0
    assert standby["seen"]["is_unchanged"] and standby["caveat"] == ""


@pytest.mark.parametrize("name", WARMED)
def test_watching_ends_with_the_first_step_and_causes_no_recompile(outcomes, name):
    seen = outcomes[name]["member"]["seen"]
    (_, before), (_, first), (_, after) = seen["compilations"]
    assert before < first == after
    assert not any(seen["intercepted"])


def test_watching_adds_no_graph_and_no_break(outcomes):
    assert outcomes["by_method"]["member"]["seen"] == outcomes["unwatched"]["member"]["seen"]


def test_only_hooks_that_steer_the_model_see_the_warm_up(outcomes):
    member, standby = (outcomes["hooked"][who]["seen"] for who in ("member", "standby"))
    assert standby["early"] == []
    assert standby["log"] == member["log"] == ["forward", "gradient"] * 6


def test_what_cannot_be_warmed_is_a_caveat(outcomes):
    assert "other than a module of the state" in outcomes["unwatched"]["member"]["caveat"]


def test_a_failed_warm_up_is_a_caveat_and_leaves_fsdp_usable(outcomes):
    standby = outcomes["fails"]["standby"]
    assert "the warm-up of model failed (ValueError: not now)" in standby["caveat"]
    assert standby["seen"]["is_unchanged"] and standby["seen"]["has_gradient"]


def test_a_model_that_is_not_compiled_is_not_touched(outcomes):
    assert outcomes["nothing_compiled"]["member"] == {"seen": True, "no_joins": "", "caveat": ""}


Pair = namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "FAST SLOW")


def test_arguments_are_made_again_from_plain_data():
    tokens, image = torch.arange(6).view(2, 3).t(), torch.ones(2, 1, 3).expand(2, 4, 3)
    torch._dynamo.mark_dynamic(tokens, 0)
    plain = [None, 1.5, "text", Mode.SLOW, torch.bfloat16, torch.device("cpu"), torch.Size([2])]
    value = OrderedDict(pair=Pair(tokens, tokens), image=image.requires_grad_(), plain=plain)
    described = msgspec.msgpack.decode(msgspec.msgpack.encode(describe(value, [])))
    made = make(described, {0: bytes_of([tokens])}, {})
    assert describe(made, []) == described and made["plain"] == plain
    assert made["pair"].first is made["pair"].second and torch.equal(made["pair"].first, tokens)


def test_no_other_class_is_described_or_made():
    with pytest.raises(Indescribable, match="Generator"):
        describe([torch.Generator()], [])
    with pytest.raises(Indescribable):
        make(["items", "builtins:set", []], {}, {})
