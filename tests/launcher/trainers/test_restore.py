"""A restore from holders that stall, vanish or answer."""

import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import trio

from ftd.launcher.control import peer_links
from ftd.launcher.snapshots.buffers import Buffers
from ftd.launcher.trainers import restore
from ftd.launcher.trainers.restore import RestoreFailed, Restorer
from ftd.protocol.records import Generation, Holder, Member, Restore
from ftd.protocol.snapshots import Layout, SnapshotId, shared_file

HOLDER = """
import sys, trio
from types import SimpleNamespace
from ftd.launcher.snapshots.buffers import HeldFile
from ftd.launcher.control.peer_links import PeerLinks
from ftd.launcher.snapshots.shared_memory import Region
from ftd.network import listen_on
from ftd.protocol.records import Member
from ftd.protocol.snapshots import FileInfo
from ftd.store.digests import block_digests

async def hold():
    region, listener = Region(5), listen_on("127.0.0.1")
    region.view[:5] = b"state"
    digests = block_digests(region.view[:5])
    held = SimpleNamespace(file=lambda _, name: HeldFile(FileInfo(name, 5, digests), region, 0))
    print(listener.getsockname()[1], flush=True)
    me = Member(sys.argv[1], sys.argv[1], listener.getsockname(), 1)
    peers = PeerLinks(me, b"key", None, held, print, print)
    await peers.run(trio.socket.from_stdlib_socket(listener))

trio.run(hold)
"""


@pytest.fixture
def holder(monkeypatch):
    monkeypatch.setattr(peer_links, "CONNECT_TIMEOUT_S", 0.5)
    monkeypatch.setattr(restore, "RETRY_S", 0.1)
    started = []

    def start(name):
        process = subprocess.Popen([sys.executable, "-c", HOLDER, name], stdout=subprocess.PIPE)
        started.append(process)
        return process, Member(name, name, ("127.0.0.1", int(process.stdout.readline())), 1)

    yield start
    for process in started:
        process.kill()
        process.communicate()


def joiner(members, outsiders=()):
    """Returns its restorer, and the mock that counts its calls to others and hears what it says."""
    me, buffers, heard = Member("me", "me", ("127.0.0.1", 1), 1), Buffers(1, Mock()), Mock()
    heard.connect.side_effect = peer_links.PeerLinks(
        me, b"key", Mock(), buffers, Mock(), Mock()
    ).connect
    holders = tuple(Holder(m.nonce, m.address, True, ()) for m in (*members, *outsiders))
    point = Restore(SnapshotId(7, 1), holders=holders, layout=Layout(1, 8, "model"))
    generation = Generation(2, (*members, me), True, (), point)
    context = Mock(me=me, buffers=buffers, peers=heard, say=heard.say)
    context.options.settings.store_timeout = 60
    return Restorer(context, generation), heard


async def test_a_member_that_stalls_is_waited_for(holder, monkeypatch):
    monkeypatch.setattr(restore, "NON_MEMBER_S", 0)
    process, member = holder("a")
    restorer, heard = joiner([member])
    process.send_signal(signal.SIGSTOP)

    async def wake_late():
        while heard.connect.call_count < 4:  # noqa: ASYNC110 (a mock has no event)
            await trio.sleep(0.01)
        process.send_signal(signal.SIGCONT)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wake_late)
        assert (await restorer.read(shared_file(0), None)).view == b"state"
    heard.say.assert_called_once_with("waiting for host a: timed out")


async def test_a_stalled_holder_keeps_no_other_copy_waiting(holder):
    (process, stalled), (_, good) = holder("a"), holder("b")
    restorer, heard = joiner([stalled, good])
    process.send_signal(signal.SIGSTOP)
    for part in range(8):
        assert (await restorer.read(shared_file(part), None)).view == b"state"
    assert [call.args[1] for call in heard.connect.call_args_list].count("a") == 1


async def test_holders_that_refuse_are_gone_at_once_and_all_others_are_tried(holder):
    process, gone = holder("a")
    process.kill()
    process.wait()
    many = [Member(name, name, gone.address, 1) for name in "abcd"]
    restorer, heard = joiner(many)
    with pytest.raises(RestoreFailed, match="refused") as raised:
        await restorer.read(shared_file(0), None)
    assert (raised.value.kind, heard.connect.call_count) == ("follow_on", 4)
    restorer, _ = joiner([*many, holder("e")[1]])
    assert (await restorer.read(shared_file(0), None)).view == b"state"


async def test_a_holder_that_nobody_would_eject_is_given_up(holder, monkeypatch):
    monkeypatch.setattr(restore, "NON_MEMBER_S", 0.5)
    process, outsider = holder("a")
    process.send_signal(signal.SIGSTOP)
    with trio.fail_after(30), pytest.raises(RestoreFailed, match="timed out") as raised:
        await joiner([], [outsider])[0].read(shared_file(0), None)
    assert raised.value.kind == "follow_on"
