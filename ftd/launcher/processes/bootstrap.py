"""Runs the user's script as `python -u script.py` would, but hands a crash to the launcher.

The launcher shows a job's first real traceback once, rather than one for each rank and try.
Little is imported before the script runs, as its own modules may have the same names.
"""

import errno
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import SourceFileLoader

from ftd.launcher.processes import internals
from ftd.protocol.console import outlive_console
from ftd.protocol.open_files import flush_on_request, flush_outputs
from ftd.protocol.signals import shield_loader_workers

ACKNOWLEDGE_S = 5
FLUSH_S = 1


def interpreter(module: str) -> list[str]:
    """The command that calls a module's `main` in a new Python.

    Unlike `-P -m`, it leaves `__main__` empty and sets no flag that children inherit.
    """
    return [
        *(sys.executable, "-u", "-c"),
        "__import__('sys').flags.safe_path or __import__('sys').path.pop(0); "
        f"__import__('{module}', fromlist=['main']).main()",
    ]


def cold_command(kind: str, command: Sequence[str], logs_errors: bool) -> list[str]:
    """The command that starts a trainer without the fork server's imports."""
    if kind == "program":
        return list(command)
    return [*interpreter(__name__), kind, "logged" if logs_errors else "quiet", *command]


def first_path(kind: str, target: str) -> list[str]:
    """What Python puts at the front of sys.path."""
    if sys.flags.safe_path or kind == "run_path":
        return []
    return [os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))]


def run_script(kind: str, command: Sequence[str], logs_errors: bool) -> None:
    """Runs the script in `__main__`, and reports an uncaught exception to the launcher.

    With `logs_errors`, stderr is a log of the trainer's own, and gets every traceback.
    """
    pid, environment = os.getpid(), dict(os.environ)
    sys.argv[:] = command
    sys.orig_argv[:] = [sys.executable, "-u", *["-m"] * (kind == "module"), *command]
    sys.path[:0] = first_path(kind, command[0])
    shield_loader_workers()
    outlive_console()
    flush_on_request()
    try:
        if kind == "module":
            sys.argv[0] = "-m"  # until its packages have been imported
            internals.module_runner()(command[0])
        elif kind == "run_path":
            record = import_module("torch.distributed.elastic.multiprocessing.errors").record
            record(import_module("runpy").run_path)(command[0], run_name="__main__")
        else:
            _run_file(os.path.join(os.getcwd(), command[0]))
    except SystemExit:
        raise
    except BaseException as error:
        error.__traceback__ = internals.without_frames_of(__file__, error.__traceback__)
        is_default = internals.is_default_excepthook(sys.excepthook)  # so it may be skipped
        if logs_errors and is_default:  # first, as a trainer that has reported is soon killed
            sys.excepthook(type(error), error, error.__traceback__)
        if os.getpid() == pid:
            flush_outputs(FLUSH_S, closing=False)
        reported = os.getpid() == pid and _report(error, environment)
        if not is_default or not (reported or logs_errors):
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _run_file(path: str) -> None:
    main = sys.modules["__main__"]
    main.__dict__.update(__file__=path, __cached__=None)
    main.__loader__ = SourceFileLoader("__main__", path)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, main.__dict__)


def _report(error: BaseException, environment: dict[str, str]) -> bool:
    """Sends the error to the launcher. Returns False if its traceback still has to be printed."""
    try:
        import msgspec

        from ftd.protocol.blocking import BlockingChannel
        from ftd.protocol.failures import describe
        from ftd.protocol.framing import Disconnected
        from ftd.protocol.trainer import CONTACT_VARIABLE, Contact, Crashed, Quit

        contact = msgspec.json.decode(environment[CONTACT_VARIABLE], type=Contact)
        address, raised = f"\0{contact.launcher_socket}", describe(error)
        try:
            channel = BlockingChannel.connect(address)
            channel.send(Crashed(contact.generation, contact.local_rank, raised))
            channel.receive(Quit, ACKNOWLEDGE_S)
        except Disconnected:
            if not _has_no_listener(address):
                return False
            # Whatever fails once the launcher has been killed is no fault of the script.
            why = f"its launcher has gone ({raised.summary!r})"
            sys.stderr.write(f"ftd: rank {contact.rank} ends, as {why}\n")
    except Exception:  # the script's modules broke an import
        return False
    return True


def _has_no_listener(address: str) -> bool:
    import socket

    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(address) == errno.ECONNREFUSED


def main() -> None:
    run_script(sys.argv[1], sys.argv[3:], sys.argv[2] == "logged")
