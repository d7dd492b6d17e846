"""What a signal to the launcher sets off."""

import signal
from contextlib import suppress
from types import FrameType

import trio

from ftd.launcher.context import LauncherContext
from ftd.protocol.signals import stop_signals


async def handle_signals(host: LauncherContext, launcher: trio.CancelScope) -> None:
    def act(number: signal.Signals) -> None:
        if not host.facts.value.exiting:
            host.say(f"{number.name}: leaving once the state is safe; Ctrl-C stops at once")
            host.update_facts(exiting=number.name)
        elif number == signal.SIGINT:
            host.say("stopping at once; steps since the last checkpoint may be lost")
            launcher.cancel()

    def hear(number: int, frame: FrameType | None) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(act, signal.Signals(number))

    # trio's own receiver would put the old handlers back, and a late signal would then replace
    # the exit code that the job has earned.
    token, heard = trio.lowlevel.current_trio_token(), stop_signals(host.signals)
    host.update_facts(shutdown_timeout=host.shutdown_timeout)
    for number in heard:
        signal.signal(number, hear)
    try:
        await trio.sleep_forever()
    finally:
        for number in heard:
            signal.signal(number, signal.SIG_IGN)
