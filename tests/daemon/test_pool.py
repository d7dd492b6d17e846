"""Pools on real loopback sockets."""

import socket
from contextlib import AsyncExitStack

import pytest
import trio
from structlog.testing import capture_logs

from ftd.daemon.pool import DATAGRAM_OVERHEAD_BYTES, open_pool
from ftd.errors import FtdError
from ftd.protocol.gossip import Drain, HostInfo

KEY, OTHER_KEY = b"k" * 32, b"o" * 32
ANY_PORT = ("127.0.0.1", 0)


def pool(name, keys=(KEY,), bind=ANY_PORT, on_change=lambda: None):
    return open_pool(name, keys, bind, on_change)


def state(viewer, name):
    return viewer.hosts[name].state if name in viewer.hosts else None


async def until(condition):
    with trio.fail_after(20):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


async def join(one, other):
    one.meet(other.address)
    await until(lambda: len(one.hosts) > 1 and one.hosts == other.hosts)


def has_ipv6():
    try:
        with socket.socket(socket.AF_INET6) as sock:
            sock.bind(("::1", 0))
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    "ip",
    [
        "127.0.0.1",
        pytest.param("::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")),
    ],
)
async def test_hosts_share_info_and_drains_and_see_a_leave(ip):
    seen = []
    async with (
        pool("a", bind=(ip, 0), on_change=lambda: seen.append(dict(a.drains))) as a,
        pool("b", bind=(ip, 0)) as b,
    ):
        async with pool("c", bind=(ip, 0)) as c:
            b.meet(a.address)
            c.meet(a.address)
            c.publish(HostInfo("hot", busy=True))
            drain = Drain("b", True, "fan", 1, "c")
            c.merge_drain(drain)
            await until(lambda: "c" in b.hosts and b.hosts["c"].info.note == "hot")
            await until(lambda: {"b": drain} in seen and b.drains == {"b": drain})
        await until(lambda: state(a, "c") == state(b, "c") == "left")


async def test_a_users_pool_is_paced_for_datagrams_with_the_key_and_for_no_others():
    paced, allowed = [], trio.Event()

    async def pace(size):
        paced.append(size)
        await allowed.wait()

    async with open_pool("a", [KEY], ANY_PORT, lambda: None, pace=pace) as a:
        with socket.socket(type=socket.SOCK_DGRAM) as stranger:
            stranger.sendto(b"x" * 100, a.address)
        await until(lambda: a.refused == 1)
        assert paced == []

        allowed.set()
        async with pool("b") as b:
            await join(b, a)
            allowed = trio.Event()
            b.publish(HostInfo("hot"))
            b.probe("a")
            before = len(paced)
            await until(lambda: max(paced[before:], default=0) > DATAGRAM_OVERHEAD_BYTES)
            assert a.hosts["b"].info.note == ""
            allowed.set()
            await until(lambda: a.hosts["b"].info.note == "hot")


async def test_a_cancelled_pool_still_says_that_it_left():
    async with pool("a") as a:
        with trio.CancelScope() as scope:
            async with pool("b") as b:
                await join(b, a)
                scope.cancel()
                await trio.sleep_forever()
        assert scope.cancelled_caught
        await until(lambda: state(a, "b") == "left")


async def test_a_host_restarted_on_another_port_is_accepted():
    async with pool("a") as a:
        async with pool("b") as b:
            b.publish(HostInfo("old"))
            await join(b, a)
        async with pool("b", bind=("127.0.0.2", 0)) as b:
            await join(b, a)
            assert (state(a, "b"), a.hosts["b"].address) == ("alive", b.address)
            assert a.hosts["b"].info == HostInfo()


async def test_a_host_that_stops_answering_is_suspected_and_its_accuser_logged():
    with capture_logs() as logs:
        async with pool("a") as a, pool("b") as b:
            await join(b, a)
            b.use_keys([OTHER_KEY])
            a.probe("b")
            await until(lambda: state(a, "b") == "suspect")
            b.use_keys([KEY])
            a.probe("b")
            await until(lambda: state(a, "b") == "alive")
    assert any(log.get("host") == "b" and log.get("accuser") == "a" for log in logs)


async def test_hosts_midway_through_a_key_rotation_understand_each_other():
    async with pool("a", [KEY, OTHER_KEY]) as a, pool("b", [OTHER_KEY, KEY]) as b:
        await join(b, a)
        assert set(a.hosts) == {"a", "b"}


async def test_another_cluster_changes_nothing_and_both_sides_say_why():
    def warned():
        return {log["gossip_port"] for log in logs if "another cluster" in log["event"]}

    with capture_logs() as logs:
        async with pool("a") as a, pool("x", [OTHER_KEY]) as x:
            x.meet(a.address)
            await until(lambda: warned() == {a.address[1], x.address[1]})
            assert (set(a.hosts), set(x.hosts)) == ({"a"}, {"x"})


async def test_garbage_and_idle_connections_cost_one_warning_and_block_nobody():
    with capture_logs() as logs:
        async with pool("a") as a, pool("b") as b, AsyncExitStack() as streams:
            with trio.socket.socket(type=socket.SOCK_DGRAM) as udp:
                for size in range(50):
                    await udp.sendto(b"?" * size, a.address)
            for junk in [b"", b"ftd", b"?" * 5000] * 5:
                stream = await streams.enter_async_context(await trio.open_tcp_stream(*a.address))
                await stream.send_all(junk)
            await join(b, a)
    assert sum("not ftd gossip" in log["event"] for log in logs) == 1


async def test_a_silent_connection_is_closed(autojump_clock):
    autojump_clock.autojump_threshold = 0.02
    async with pool("a") as a, await trio.open_tcp_stream(*a.address) as stream:
        with trio.fail_after(60):
            assert await stream.receive_some()
            assert await stream.receive_some() == b""


@pytest.mark.parametrize("kind", [socket.SOCK_DGRAM, socket.SOCK_STREAM])
async def test_a_taken_port_is_a_plain_error(kind):
    with socket.socket(type=kind) as taken:
        taken.bind(ANY_PORT)
        with pytest.raises(FtdError, match="cannot listen for gossip"):
            async with pool("a", bind=taken.getsockname()):
                pass


@pytest.mark.parametrize(("name", "keys"), [("", [KEY]), ("n" * 129, [KEY]), ("a", [b"short"])])
async def test_a_bad_name_or_key_is_a_plain_error(name, keys):
    with pytest.raises(FtdError, match="bytes"):
        async with pool(name, keys):
            pass


async def test_an_error_in_the_block_comes_out_unwrapped_and_frees_the_port():
    with pytest.raises(FtdError, match="mine"):
        async with pool("a") as a:
            raise FtdError("mine")
    async with pool("a", bind=a.address) as again:
        assert again.address == a.address
