import pytest
import torch

from trainer_hooks.in_place.layout import Layout, group_keys


def dimensions(*shape):
    """Returns the groups of each dimension of a mesh, as torch lays them out."""
    mesh = torch.arange(torch.Size(shape).numel()).view(shape)
    rows = (mesh.movedim(dim, -1).reshape(-1, size) for dim, size in enumerate(shape))
    return [list(map(tuple, each.tolist())) for each in rows]


def set_up(rank, size, *calls):
    """Returns the layout of a process that saw these calls, and its own groups."""
    layout = Layout()
    made = [layout.add(ranks, size, rank in ranks) for ranks in (tuple(range(size)), *calls)]
    return layout, [each for each in made if rank in each.ranks]


def set_up_mesh(rank, *shape):
    calls = [ranks for groups in dimensions(*shape) for ranks in groups]
    return set_up(rank, torch.Size(shape).numel(), *calls)


@pytest.mark.parametrize("inner", [(), (1,), (2,), (3,), (2, 3), (2, 1, 2)])
@pytest.mark.parametrize("outer", [1, 2, 5])
def test_any_process_gets_the_groups_of_a_new_mesh_at_any_rank(inner, outer):
    block = torch.Size(inner).numel()
    wanted = dimensions(outer, *inner)
    for first_rank in range(3 * block):
        layout, own = set_up_mesh(first_rank, 3, *inner)
        assert layout.geometry(own, own[2:], 3 * block)[:3] == (block, True, 0)
        for rank in range(outer * block):
            got = [layout.members(made, rank, outer * block) for made in own[1:]]
            assert got == [next(g for g in groups if rank in g) for groups in wanted]


def test_a_world_of_one_grows():
    layout, own = set_up(0, 1, (0,))
    assert [layout.members(made, 2, 3) for made in own] == [(0, 1, 2)] * 2


@pytest.mark.parametrize(("shape", "sharded"), [((2, 2), 0), ((2, 2), 1), ((1, 4), 2)])
def test_state_sharded_over_an_outermost_axis_fixes_the_size(shape, sharded):
    layout, own = set_up_mesh(1, *shape)
    assert layout.geometry(own, [own[sharded]], 4)[:2] == (4, False)


def test_siblings_need_not_be_made_one_after_the_other():
    layout, own = set_up(3, 4, (0, 1), (0, 2), (2, 3), (1, 3))
    assert [layout.members(made, 4, 6) for made in own[1:]] == [(4, 5), (0, 2, 4)]


@pytest.mark.parametrize(
    ("calls", "pinned"),
    [
        ([(0, 1)], 2),
        ([(0,)], 1),
        ([(0, 2, 4)], 5),
        ([(0, 1, 2, 3), (4, 5)], 6),
        ([(1, 2), (3, 4), (0, 5)], 6),
        ([(1, 0), (3, 2), (5, 4)], 6),
        ([(0, 1), (2, 3), (4, 5), (0, 1)], 2),
    ],
)
def test_other_groups_pin_their_ranks_as_every_rank_knows(calls, pinned):
    found = {(it := set_up(rank, 6, *calls))[0].geometry(it[1], [], 6) for rank in range(6)}
    assert [geometry.pinned for geometry in found] == [pinned]
    layout, own = set_up(calls[-1][0], 6, *calls)
    assert layout.members(own[-1], 7, 8) == calls[-1]


def test_siblings_from_before_a_change_do_not_count():
    layout, _ = set_up(0, 4, (2, 3))
    layout.begin_epoch()
    assert layout.axis(layout.add((0, 1), 4, True)) is None


def test_the_fingerprint_shows_the_inner_shape_and_not_the_rank_or_the_size():
    def fingerprint(rank, *shape):
        layout, own = set_up_mesh(rank, *shape)
        return layout.geometry(own, [], 0).fingerprint

    assert fingerprint(0, 2, 4) == fingerprint(9, 3, 4)
    assert len({fingerprint(0, 2, 4), fingerprint(0, 4, 2), fingerprint(0, 1, 4)}) == 3


def test_keys_differ_by_members_and_order_and_not_by_other_groups():
    keys = group_keys([(0, 1, 3), (0, 2, 3), (0, 1, 3)])
    assert len(set(keys)) == 3 and group_keys([(0, 1, 3), (0, 1, 3)]) == keys[::2]
