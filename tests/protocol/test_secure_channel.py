import pytest
import trio

from ftd.network import listen_on
from ftd.protocol.channel import serve
from ftd.protocol.framing import Disconnected
from ftd.protocol.secure import MAGIC, SALT_BYTES, Absent, OtherVersion, SecureChannel
from ftd.protocol.versions import Versions

KEY = bytes(range(32))


@pytest.fixture(params=["127.0.0.1", "::1"])
async def server(request, nursery):
    heard = []

    async def echo(sock):
        channel = await SecureChannel.accept(sock, KEY, "nonce")
        while True:
            heard.append(await channel.receive(str))
            await channel.send(heard[-1])

    try:
        listener = trio.socket.from_stdlib_socket(listen_on(request.param))
    except OSError:
        pytest.skip(f"this machine has no {request.param}")
    with listener:
        nursery.start_soon(serve, listener, echo, 4)
        yield listener.getsockname()[:2], heard
        nursery.cancel_scope.cancel()


async def test_another_jobs_key_gets_nowhere(server):
    address, _ = server
    with pytest.raises(Disconnected, match="this job's key"):
        await SecureChannel.connect(address, bytes(32), "nonce")


async def test_another_launcher_on_the_port_counts_as_absent(server):
    address, _ = server
    with pytest.raises(Absent):
        await SecureChannel.connect(address, KEY, "its predecessor")


async def test_a_recorded_conversation_cannot_be_replayed(server, monkeypatch):
    address, heard = server
    recorded, write = [], SecureChannel._write

    async def record(channel, data):
        if channel.socket.getpeername()[:2] == address:
            recorded.append(data)
        await write(channel, data)

    monkeypatch.setattr(SecureChannel, "_write", record)
    with await SecureChannel.connect(address, KEY, "nonce") as channel:
        await channel.send("stop the job")
        assert await channel.receive(str) == "stop the job"
    assert b"stop the job" not in b"".join(recorded)

    async with await trio.open_tcp_stream(*address) as stream:
        await stream.send_all(b"".join(recorded))
        with trio.fail_after(30):
            async for _ in stream:  # until the server hangs up
                pass
    assert heard == ["stop the job"]


async def test_versions_are_agreed_on_and_a_mismatch_names_both(server, monkeypatch):
    address, _ = server
    greet = SecureChannel._greet

    async def greet_as_upgraded(channel, key, calling):
        if calling:
            return await greet(channel, key, calling)
        await channel._write(MAGIC + bytes([offer.pack()]) + bytes(SALT_BYTES))
        await trio.sleep_forever()

    monkeypatch.setattr(SecureChannel, "_greet", greet_as_upgraded)
    offer = Versions(3, older=1)
    with pytest.raises(OtherVersion, match="speaks protocol 2 to 3 and this host 1"):
        await SecureChannel.connect(address, KEY, "nonce")
    offer = Versions(3, older=2)
    with SecureChannel((await trio.open_tcp_stream(*address)).socket) as channel:
        await channel._greet(KEY, calling=True)
        assert channel.version == 1
