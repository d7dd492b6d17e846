"""`ftd completion`."""

import argparse

from ftd import exit_codes
from ftd.cli import COMMANDS, load_command

# An argument whose placeholder holds one of these words names something on disk.
_FILES = ("FILE", "PATH", "SCRIPT", "ARGS")
_FOLDERS = ("DIR", "STORE", "FOLDER")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"), help="the shell that will read it")
    parser.epilog = 'To try it in this shell: eval "$(ftd completion bash)"'


def execute(args: argparse.Namespace) -> int:
    import shtab

    top = argparse.ArgumentParser(prog="ftd")
    top.add_argument("--version", action="version", help="show the version and exit")
    commands = top.add_subparsers()
    for name, summary in COMMANDS.items():
        parser = commands.add_parser(name, help=summary, description=summary)
        load_command(name).configure(parser)
    _complete_paths(top, {_FILES: shtab.FILE, _FOLDERS: shtab.DIRECTORY})
    print(shtab.complete(top, args.shell))
    return exit_codes.FINISHED


def _complete_paths(parser: argparse.ArgumentParser, kinds: dict[tuple[str, ...], object]) -> None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                _complete_paths(child, kinds)
            continue
        for words, kind in kinds.items():
            if any(word in str(action.metavar) for word in words):
                vars(action).setdefault("complete", kind)
