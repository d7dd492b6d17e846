"""Which user of this host is at the other end of a TCP connection."""

import ipaddress
import sys
from contextlib import suppress

from ftd.protocol.records import Address

NOBODY = 65534


def caller_uid(caller: Address, listener: Address) -> int | None:
    """Returns the owner of the caller's socket, or None for a caller on another host."""
    wanted = (_plain(caller[0]), caller[1], listener[1])
    for table in ("/proc/self/net/tcp", "/proc/self/net/tcp6"):
        with suppress(OSError), open(table) as lines:
            for line in lines:
                if f":{caller[1]:04X} " not in line:
                    continue
                _, local, remote, _, _, _, _, uid, _, inode, *_ = line.split()
                (ip, port), (_, to_port) = _endpoint(local), _endpoint(remote)
                # A socket that was closed lingers with no inode, and as root's.
                if (ip, port, to_port) == wanted and inode != "0":
                    return int(uid)
    is_local = wanted[0].is_loopback or wanted[0] == _plain(listener[0])
    return NOBODY if is_local else None


def _endpoint(text: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    words, _, port = text.partition(":")
    packed = b"".join(
        int(words[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(words), 8)
    )
    return _plain(packed), int(port, 16)


def _plain(ip: str | bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(ip.partition("%")[0] if isinstance(ip, str) else ip)
    return getattr(address, "ipv4_mapped", None) or address
