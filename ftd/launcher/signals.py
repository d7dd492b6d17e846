"""The launcher's signal handlers."""

import signal
from contextlib import suppress
from types import FrameType

import trio

from ftd.launcher.context import LauncherContext
from ftd.protocol.signals import stop_signals


async def handle_signals(context: LauncherContext, launcher: trio.CancelScope) -> None:
    """The first stop signal starts a planned leave. A Ctrl-C after that cancels `launcher`."""

    def act(number: signal.Signals) -> None:
        if not context.facts.value.exiting:
            context.say(f"{number.name}: leaving once the state is safe; Ctrl-C stops at once")
            context.update_facts(exiting=number.name)
        elif number == signal.SIGINT:
            context.say("stopping at once; steps since the last checkpoint may be lost")
            launcher.cancel()

    def handler(number: int, frame: FrameType | None) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(act, signal.Signals(number))

    # trio's own receiver would put the old handlers back, and a late signal would then replace
    # the exit code that the job has earned.
    token, numbers = trio.lowlevel.current_trio_token(), stop_signals(context.options.signals)
    context.update_facts(shutdown_timeout=context.options.shutdown_timeout)
    for number in numbers:
        signal.signal(number, handler)
    try:
        await trio.sleep_forever()
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
