import gc
import mmap
import tracemalloc

import pytest
import trio
from msgspec.structs import replace

from ftd.protocol.snapshots import TENSORS_KEY, Layout, SnapshotId, rank_file, shared_file
from ftd.store.base import Conflict, Corrupt, Missing, StoreError
from ftd.store.checkpoints import (
    read_blocks,
    read_manifest,
    upload_file,
    verify_checkpoint,
    write_manifest,
)
from ftd.store.manifest import FORMAT, Manifest, TensorInfo, decode_manifest, encode_manifest
from ftd.store.opening import join_location, open_store
from tests.store.support import LARGE, MIB, QUICK_RETRIES, info_of, safetensors_file

FOLDER = "checkpoints/one"
SNAPSHOT = SnapshotId(step=7, generation=2)
LAYOUT = Layout(world_size=2, shared_parts=1, fingerprint="f", sharded=True)
BLOB = LARGE[: 2 * MIB + 5]
TENSORS = {
    "blob": {"dtype": "U8", "shape": [len(BLOB)]},
    "weight": {"dtype": "F32", "shape": [4, 2]},
    "empty": {"dtype": "F32", "shape": [0, 2]},
}


def shard(first_row, rows, dtype="F32"):
    return safetensors_file(
        {"weight": (dtype, [rows, 2], bytes(8 * rows))},
        {"DCP_SHARDING_INFO": {"weight": {"saved_offsets": [first_row, 0]}}},
    )


def snapshot_files(second_shard=None, tensors=TENSORS):
    shared = safetensors_file({"blob": ("U8", [len(BLOB)], BLOB)}, {TENSORS_KEY: tensors})
    return {
        shared_file(0): shared,
        rank_file(0): shard(0, 3),
        rank_file(1): second_shard or shard(3, 1),
    }


def large_file():
    view = safetensors_file({"blob": ("U8", [len(LARGE)], LARGE)})
    return info_of(shared_file(0), view), view


async def upload(store, views):
    return [await upload_file(store, FOLDER, info_of(*item), item[1]) for item in views.items()]


async def save(store, views):
    files = await upload(store, views)
    await write_manifest(store, FOLDER, "job", SNAPSHOT, LAYOUT, files)
    return files


async def problems(store):
    return await verify_checkpoint(store, FOLDER, lambda _: None)


async def damage(store, name, change):
    key = f"{FOLDER}/{name}"
    data = change(await store.get(key))
    await (store.delete(key) if data is None else store.put(key, data))


def flip(data, at=-1, bit=0):
    flipped = bytearray(data)
    flipped[at] ^= 1 << bit
    return bytes(flipped)


each_damage = pytest.mark.parametrize(
    "change", [flip, lambda data: data[:-1], lambda _: None], ids=["flipped", "short", "missing"]
)


async def test_a_checkpoint_round_trips(any_store):
    views = snapshot_files()
    files = await save(any_store, views)
    async with open_store(join_location(any_store.location, FOLDER)) as inner:
        manifest = await read_manifest(inner, "")
        assert (manifest.job, manifest.snapshot, manifest.layout) == ("job", SNAPSHOT, LAYOUT)
        assert set(manifest.files) == set(files)
        assert manifest.tensors["weight"] == TensorInfo("F32", (4, 2))
        for file in manifest.files:
            buffer = bytearray(file.info.size)
            blocks = range(len(file.info.digests) // 8)
            await read_blocks(inner, "", file.info, blocks, memoryview(buffer))
            assert buffer == views[file.info.name]
        progress = []
        assert await verify_checkpoint(inner, "", progress.append) == []
        assert sum(progress) == sum(map(len, views.values()))


async def test_a_second_upload_succeeds_only_with_the_same_bytes(any_store):
    info, view = large_file()
    first = await upload_file(any_store, FOLDER, info, view)
    assert await upload_file(any_store, FOLDER, info, view) == first
    for other in (memoryview(flip(view)), shard(0, 1)):
        with pytest.raises(Conflict, match=info.name):
            await upload_file(any_store, FOLDER, info_of(info.name, other), other)


@pytest.mark.parametrize("large", [False, True])
async def test_a_buffer_damaged_since_the_snapshot_is_never_published(
    any_store, large, monkeypatch
):
    view = large_file()[1] if large else shard(0, 1)
    info = info_of("file", view)
    view[-1] ^= 1
    run_sync = trio.to_thread.run_sync

    async def slow_to_inspect(function, *arguments, **options):
        if getattr(function, "__name__", "") == "_inspect_buffer":
            await trio.sleep(0.5)  # gives an ungated write the time to land
        return await run_sync(function, *arguments, **options)

    monkeypatch.setattr(trio.to_thread, "run_sync", slow_to_inspect)
    with pytest.raises(Corrupt, match="in memory has changed"):
        await upload_file(any_store, FOLDER, info, view)
    assert await any_store.list(FOLDER) == []


async def test_nonfinite_tensors_are_stored_and_the_first_few_named(any_store):
    view = safetensors_file({f"w{number}": ("F16", [1], b"\x00\x7c") for number in range(9)})
    stored = await upload_file(any_store, FOLDER, info_of("file", view), view)
    assert stored.nonfinite == ("w0", "w1", "w2", "w3", "w4")
    assert await any_store.get(f"{FOLDER}/file") == view


@pytest.mark.parametrize(
    "data", [b"", b"\xff" * 20, b"\2\0\0\0\0\0\0\0[]", bytes(shard(0, 1))[:-1]]
)
async def test_a_buffer_that_is_no_safetensors_file_is_refused(tmp_path, data):
    async with open_store(str(tmp_path)) as store:
        with pytest.raises(Corrupt, match="not a valid checkpoint file"):
            await upload(store, {"file": memoryview(data)})


async def test_uploading_copies_no_buffer_and_checking_holds_little(any_store):
    size = 128 * MIB
    source = safetensors_file({"zeros": ("F32", [size // 4], bytes(size))})
    view = memoryview(mmap.mmap(-1, len(source)))
    view[:] = source
    info = info_of("file", view)
    await upload(any_store, {"warm-up": shard(0, 1)})
    tracemalloc.start()
    try:
        await upload_file(any_store, FOLDER, info, view)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
        await upload_file(any_store, FOLDER, info, view)
        assert tracemalloc.get_traced_memory()[1] < 96 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("large", [False, True])
async def test_a_buffer_can_be_unmapped_as_soon_as_the_calls_return(any_store, large):
    source = large_file()[1] if large else shard(0, 1)
    info = info_of("file", source)
    gc.disable()
    try:
        with mmap.mmap(-1, info.size) as mapping, memoryview(mapping) as view:
            view[:] = source
            for _ in range(2):
                await upload_file(any_store, FOLDER, info, view)
            await read_blocks(any_store, FOLDER, info, [0], view)
    finally:
        gc.enable()


async def test_a_manifest_waits_for_every_file(any_store):
    files = await upload(any_store, snapshot_files())
    with pytest.raises(Missing, match=rank_file(1)):
        await write_manifest(any_store, FOLDER, "job", SNAPSHOT, LAYOUT, files[:2])
    for change, error in [(lambda data: data[:-1], Corrupt), (lambda _: None, Missing)]:
        await damage(any_store, rank_file(0), change)
        with pytest.raises(error, match=rank_file(0)):
            await write_manifest(any_store, FOLDER, "job", SNAPSHOT, LAYOUT, files)
    with pytest.raises(Corrupt, match="does not exist"):
        await read_manifest(any_store, FOLDER)


async def test_several_hosts_may_write_the_manifest_of_one_snapshot(any_store):
    layout = replace(LAYOUT, sharded=False)
    files = await upload(any_store, snapshot_files())
    for known in (files, files[::-1], files[:2]):
        await write_manifest(any_store, FOLDER, "job", SNAPSHOT, layout, known)
    assert len((await read_manifest(any_store, FOLDER)).files) == 3
    with pytest.raises(Conflict):
        await write_manifest(any_store, FOLDER, "job", replace(SNAPSHOT, step=8), layout, files)


async def test_a_header_longer_than_a_block(any_store):
    many = {f"layers.{n}.{'x' * 200}": {"dtype": "F32", "shape": [0]} for n in range(6000)}
    await save(any_store, snapshot_files(tensors=TENSORS | many))
    assert len((await read_manifest(any_store, FOLDER)).tensors) == 6003


def test_any_flipped_bit_in_a_manifest_is_corruption():
    tensors = {"é": TensorInfo("F32", (4,))}
    manifest = Manifest(FORMAT, "job", SNAPSHOT, LAYOUT, (), tensors)
    data = encode_manifest(manifest)
    assert decode_manifest(data, "here") == manifest
    for at in range(len(data)):
        for bit in range(8):
            with pytest.raises(Corrupt):
                decode_manifest(flip(data, at, bit), "here")


def test_a_newer_manifest_asks_for_an_upgrade():
    data = encode_manifest(Manifest(FORMAT + 1, "job", "shaped", "in new ways", (), {}))
    with pytest.raises(StoreError, match="Upgrade ftd") as caught:
        decode_manifest(data, "here")
    assert not isinstance(caught.value, Corrupt)


async def test_only_the_wanted_blocks_are_read_and_neighbours_together(any_store, monkeypatch):
    info, view = large_file()
    await upload_file(any_store, FOLDER, info, view)
    reads, read_into = [], any_store.read_into

    async def spy(key, offset, part):
        reads.append((offset, len(part)))
        await read_into(key, offset, part)

    monkeypatch.setattr(any_store, "read_into", spy)
    buffer, expected = bytearray(info.size), bytearray(info.size)
    await read_blocks(any_store, FOLDER, info, [17, 3, 2, 4, 3], memoryview(buffer))
    assert sorted(reads) == [(2 * MIB, 3 * MIB), (17 * MIB, info.size - 17 * MIB)]
    for offset, size in reads:
        expected[offset : offset + size] = view[offset : offset + size]
    assert buffer == expected


async def test_a_bit_flipped_on_the_way_is_read_again(any_store, monkeypatch):
    views = snapshot_files()
    info = (await save(any_store, views))[0].info
    flips, read_into = [0, 1], any_store.read_into

    async def unreliable(key, offset, part):
        await read_into(key, offset, part)
        part[0] ^= flips.pop()

    monkeypatch.setattr(any_store, "read_into", unreliable)
    buffer = bytearray(info.size)
    await read_blocks(any_store, FOLDER, info, [0, 1, 2], memoryview(buffer))
    assert buffer == views[info.name]


@each_damage
async def test_a_damaged_file_is_corrupt_and_verify_names_it(any_store, change):
    info = (await save(any_store, snapshot_files()))[0].info
    await damage(any_store, info.name, change)
    with pytest.raises(Corrupt, match=info.name):
        await read_blocks(any_store, FOLDER, info, [2], memoryview(bytearray(info.size)))
    [problem] = await problems(any_store)
    assert info.name in problem


@pytest.mark.parametrize(
    ("views", "complaint"),
    [
        (snapshot_files(shard(0, 1)), "leave part of its shape [4, 2] out"),
        (snapshot_files(shard(3, 2)), "holds F32 [2, 2] at [3, 0] of weight"),
        (snapshot_files(shard(3, 1, "I32")), "holds I32"),
        (
            snapshot_files(tensors=TENSORS | {"bias": {"dtype": "F32", "shape": []}}),
            "No file holds the tensor bias",
        ),
    ],
    ids=["gap", "outside", "dtype", "absent"],
)
async def test_verify_finds_shards_that_do_not_add_up(tmp_path, views, complaint):
    async with open_store(str(tmp_path)) as store:
        await save(store, views)
        assert complaint in (await problems(store))[0]


async def test_an_unreachable_store_is_not_corruption(proxy, s3_location):
    async with open_store(s3_location, QUICK_RETRIES) as store:
        info = (await save(store, snapshot_files()))[0].info
        proxy.throttle()
        for call in (
            lambda: read_manifest(store, FOLDER),
            lambda: read_blocks(store, FOLDER, info, [0], memoryview(bytearray(info.size))),
            lambda: problems(store),
        ):
            with pytest.raises(StoreError) as caught:
                await call()
            assert type(caught.value) is StoreError
