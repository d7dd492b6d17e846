"""`ftd completion`: prints a shell completion script for every command."""

import argparse
from typing import Any

from ftd.cli import COMMANDS, load_command

# An argument whose placeholder holds one of these words names something on disk.
_FILES = ("FILE", "PATH", "SCRIPT", "ARGS")
_FOLDERS = ("DIR", "STORE", "FOLDER")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"), help="the shell that will read it")
    parser.epilog = 'To try it in this shell: eval "$(ftd completion bash)"'


def execute(args: argparse.Namespace) -> None:
    import shtab

    top = _PathCompletingParser(prog="ftd")
    top.add_argument("--version", action="version", help="show the version and exit")
    commands = top.add_subparsers()
    for name, summary in COMMANDS.items():
        parser = commands.add_parser(name, help=summary, description=summary)
        load_command(name).configure(parser)
    print(shtab.complete(top, args.shell))


class _PathCompletingParser(argparse.ArgumentParser):
    """Tells shtab which arguments are paths. It is only ever described, and never parses."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Replaces the default action, in argument groups too. Subparsers are of this class.
        self.register("action", None, _describe_argument)


def _describe_argument(**options: Any) -> argparse.Action:
    import shtab

    action = argparse.Action(**options)
    for words, kind in ((_FILES, shtab.FILE), (_FOLDERS, shtab.DIRECTORY)):
        if any(word in str(action.metavar) for word in words):
            vars(action).setdefault("complete", kind)
    return action
