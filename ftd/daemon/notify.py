"""What the daemon tells systemd, as in sd_notify(3)."""

import os
import socket
import time
from contextlib import suppress

import trio

from ftd.text import one_line

BEATS_PER_DEADLINE = 4


class SystemdNotifier:
    """Sends readiness and watchdog messages to systemd. Does nothing outside a service."""

    def __init__(self) -> None:
        # Taken out of the environment, so that no child speaks for the daemon.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        deadline, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        is_mine = deadline.isdecimal() and pid in ("", str(os.getpid()))
        self._deadline_s = int(deadline) / 1e6 if is_mine else 0

    def ready(self, status: str) -> None:
        self._send(f"READY=1\nSTATUS={one_line(status)[:1000]}")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    async def feed_watchdog(self) -> None:
        """Pings the watchdog from an ordinary task, which stops if the event loop is stuck."""
        while self._deadline_s:
            self._send("WATCHDOG=1")
            await trio.sleep(self._deadline_s / BEATS_PER_DEADLINE)

    def _send(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.settimeout(1)
                sock.sendto(message.encode(), self._address)
