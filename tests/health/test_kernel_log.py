"""Finding Xids in the kernel's words."""

import os
from contextlib import closing

import pytest
import trio

from ftd.core.health.rules import Rules
from ftd.core.health.xids import LogParser, classify
from ftd.health.kernel_log import KernelLog

XID = "NVRM: Xid (PCI:0000:3B:00)"
SWITCH = "nvidia-nvswitch2: SXid (PCI:0000:3b:00.0)"
FALLEN = [
    "NVRM: The NVIDIA GPU 0000:3b:00.0",
    "NVRM: (PCI ID: 10de:2330) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
]


@pytest.mark.parametrize(
    "prefix", ["", "4,77,123456,-,caller=T1;", "[  12.5] ", "Jan  2 03:04:05 n1 kernel: [ 9.1] "]
)
@pytest.mark.parametrize(
    ("message", "number", "level"),
    [
        (f"{XID}: 31, pid=4102, name=python3, Ch 00000008", 31, "warn"),
        (f"{XID}: 13, pid=7, name=Fatal, Graphics Exception", 13, "warn"),
        (f"{XID}: 79, GPU has fallen off the bus.", 79, "failed"),
        (f"{XID}: 45, pid='<unknown>', name=<unknown>", 45, "ignore"),
        ("NVRM: Xid (0000:3b:00): 8, Channel 00000002", 8, "warn"),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:03 GPU-CI:00): 94, pid=977, Contained", 94, "warn"),
        (f"{XID}: 154, GPU recovery action changed from 0x0 (None) to 0x1 (Reset)", 154, "failed"),
        (f"{XID}: 154, GPU recovery action changed from 0x0 (None) to 0x4 (x)", 154, "degraded"),
        (f"{XID}: 154, GPU recovery action changed from 0x1 (x) to 0x0 (None)", 154, "ignore"),
        (f"{XID}: 149, NETIR_LINK_EVT Fatal XC0 i0 Link 05", 149, "failed"),
        (f"{XID}: 149, NETIR_LINK_EVT Nonfatal XC0 i0 Link 05", 149, "warn"),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", 79, "failed"),
        (r"\x0a".join(FALLEN), 79, "failed"),
        (f"{SWITCH}: 12028, Non-fatal, Link 11 egress non-posted PRIV error", 12028, "warn"),
        (f"{SWITCH}: 20034, Fatal, Link 7 LTSSM Fault Up", 20034, "failed"),
    ],
)
def test_each_shape_of_line(prefix, message, number, level):
    xid = LogParser().parse(prefix + message)
    assert (xid.number, xid.pci, classify(xid, Rules())[0]) == (number, "0000:3b:00", level)


def test_a_message_of_three_lines():
    parser = LogParser()
    assert [(xid := parser.parse(line)) and xid.number for line in FALLEN] == [None, None, 79]
    assert xid.pci == "0000:3b:00"


@pytest.mark.parametrize(
    "line",
    [
        "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.86",
        "NVRM: GPU at PCI:0000:3b:00: GPU-1234",
        f'5,9,1,-;audit: type=1400 name="/tmp/{XID}: 79, "',
        f'5,9,1,-;audit: name="/tmp/x kernel: {XID}: 79, "',
        f"Jan  2 03:04:05 n1 alice: x kernel: {XID}: 79, ",
        f"{XID}: ",
    ],
)
def test_lines_that_are_no_xid_or_only_quote_one(line):
    assert LogParser().parse(line) is None


@pytest.mark.parametrize("kind", ["file", "pipe"])
async def test_following_gives_each_new_line_once_however_it_is_written(tmp_path, kind):
    path = tmp_path / "log"
    os.mkfifo(path) if kind == "pipe" else path.write_text(f"{XID}: 79, old\n" * 100)
    writer = os.open(path, os.O_RDWR | os.O_APPEND)
    send, receive = trio.open_memory_channel(9)
    with closing(KernelLog(str(path))) as log, trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(log.follow, send.send_nowait)
            os.write(writer, f"{XID}: 13, \xff\n{XID}: 1".encode("latin-1"))
            assert (await receive.receive()).number == 13
            os.write(writer, b"19, late\n")
            assert (await receive.receive()).number == 119
            if kind == "file":
                os.ftruncate(writer, 0)
            os.write(writer, f"{XID}: 48, \n".encode())
            assert (await receive.receive()).number == 48
            nursery.cancel_scope.cancel()
    os.close(writer)
