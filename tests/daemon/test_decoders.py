"""Seeded properties of the socket's and the config's decoders, and the choice of a version."""

from contextlib import suppress
from itertools import product
from random import Random

import msgspec
import pytest

from ftd.daemon.config import load_config
from ftd.errors import FtdError
from ftd.protocol import control, sealing
from ftd.protocol.control import DrainRequest, EjectionRequest, TrainerHello, open_hello
from ftd.protocol.framing import Disconnected, FrameBuffer, decode, frame
from ftd.protocol.gossip import MessageRejected
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.launcher import LauncherEvent, LedgerSeen
from ftd.protocol.job.peers import PeerMessage, Push
from ftd.protocol.job.progress import Progress
from ftd.protocol.sealing import Frame, KeyRing, Kind
from ftd.protocol.versions import Versions
from ftd.units import parse_bytes, parse_seconds
from tests.daemon.support import launcher_hello

HELLO = launcher_hello()
HELLOS = [HELLO, TrainerHello("nonce", 1, 0), DrainRequest("n1", True, "é"), EjectionRequest(True)]
CONFIG = b"""node_name = "a"\nadmin_group = 5\n[cluster]\nseeds = ["b:1", "[::1]:2"]
[incidents]\ncommand = ["./a"]\ntimeout = "1m30s"\n[limits]\nmemory = "8GiB"\n[health]\n"""


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        inserted = rng.choice([b"", rng.randbytes(1), rng.randbytes(9), data[other : other + 9]])
        data[at : at + rng.choice([0, 1, 1, 9, len(data)])] = inserted
    return bytes(data)


@pytest.mark.parametrize("seed", range(10))
def test_frames_come_out_whole_however_the_bytes_are_cut(seed):
    rng, frames, heard = Random(seed), FrameBuffer(), []
    sent = rng.choices(HELLOS, k=30)
    stream = b"".join(map(frame, sent))
    while stream:
        size = rng.choice([1, 2, 5, 100, 5000])
        frames.feed(stream[:size])
        stream = stream[size:]
        while (payload := frames.take()) is not None:
            heard.append(open_hello(payload)[0])
    assert heard == sent and len(frames) == 0


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_message_is_refused_or_is_a_message(seed):
    rng, refused = Random(seed), 0
    readers = [(hello, lambda data: open_hello(data)[0]) for hello in HELLOS] + [
        (message, lambda data, kind=kind: decode(data, kind))
        for message, kind in [
            (LedgerSeen(HELLO.view), LauncherEvent),
            (HostFacts(exiting="SIGTERM"), LauncherEvent),
            (Push(HELLO.view.head, HELLO.view.generation), PeerMessage),
            (Progress(5, 0.1), Progress),
        ]
    ]
    for message, read in rng.choices(readers, k=2000):
        try:
            value = read(damaged(rng, msgspec.msgpack.encode(message)))
        except FtdError:
            refused += 1
        else:
            assert read(msgspec.msgpack.encode(value)) == value or "=nan" in repr(value)
    assert 1000 < refused < 2000


@pytest.mark.parametrize("payload", [b"\x81\xa1x" + b"\x91" * 10**6, b"\xdd\xff\xff\xff\xff"])
def test_endless_nesting_and_a_false_length_are_refused(payload):
    with pytest.raises(Disconnected):
        open_hello(payload)


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_config_loads_or_names_its_file(seed, tmp_path):
    rng, path = Random(seed), tmp_path / "ftd.toml"
    for _ in range(200):
        path.write_bytes(damaged(rng, CONFIG))
        try:
            assert load_config(str(path)).limits.memory >= 1 << 20
        except FtdError as error:
            assert str(error).startswith(f"{path}: ")


def test_any_text_is_a_quantity_or_a_value_error():
    rng = Random(0)
    for _, parse in product(range(3000), (parse_seconds, parse_bytes)):
        with suppress(ValueError):
            assert 0 <= parse("".join(rng.choices("0159. -emsGiBh٣\n", k=rng.randint(0, 6)))) < 1e30


def test_two_ends_agree_on_the_newest_version_that_both_speak():
    ranges = [Versions(newest, older) for newest in range(1, 6) for older in range(newest)]
    for a, b in product(ranges, ranges):
        spoken = [set(range(v.newest - v.older, v.newest + 1)) for v in (a, b)]
        assert a.agree(Versions.unpack(b.pack())) == max(spoken[0] & spoken[1], default=None)


def test_the_socket_settles_the_version_before_it_reads_the_request(monkeypatch):
    newer = DrainRequest("n1", True, protocol=3, older_protocols=2)
    assert open_hello(msgspec.msgpack.encode(newer)) == (newer, 1)
    unknown = {"type": "FromTheFuture", "protocol": 3, "older_protocols": 1}
    with pytest.raises(FtdError, match="protocol 1 and its caller 2 to 3; upgrade the daemon"):
        open_hello(msgspec.msgpack.encode(unknown))
    monkeypatch.setattr(control, "PROTOCOL", 2)
    with pytest.raises(FtdError, match="protocol 2 and its caller 1; upgrade the caller"):
        open_hello(msgspec.msgpack.encode(HELLO))


def test_gossip_takes_a_newer_peer_that_still_speaks_its_version(monkeypatch):
    keys, message = KeyRing([bytes(32)]), Frame(Kind.DATAGRAM, bytes(8), bytes(8), 1)
    with monkeypatch.context() as patch:
        patch.setattr(sealing, "VERSION", 3)
        patch.setattr(sealing, "OLDER_VERSIONS", 2)
        compatible = keys.seal(message)
        patch.setattr(sealing, "OLDER_VERSIONS", 1)
        too_new = keys.seal(message)
    assert keys.open(compatible) == message
    with pytest.raises(MessageRejected, match="speaks version 2 to 3 and this host 1"):
        keys.open(too_new)
