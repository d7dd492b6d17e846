"""`ftd config`."""

import argparse
import shutil

from ftd import exit_codes
from ftd.cli.common.output import say, warn
from ftd.errors import FtdError

_EVERYWHERE = "copy it to every host with its owner and mode, and run `systemctl reload ftd` there"
_AFTER = {
    "add": f"accepts a new key; {_EVERYWHERE}; then run `ftd config rotate promote`",
    "promote": f"seals with the new key; {_EVERYWHERE}; then run `ftd config rotate retire`",
    "retire": f"holds the new key alone; {_EVERYWHERE}",
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("--config", metavar="FILE", help="default: /etc/ftd/ftd.toml")
        return added

    check = action("check", "read the config and its key as the daemon would, and start nothing")
    check.add_argument("file", metavar="FILE", nargs="?", help="the same as --config")
    keygen = action("keygen", "make the cluster's key file; never replaces one")
    rotate = action("rotate", "take one of the three steps that replace the key without downtime")
    rotate.add_argument("step", choices=_AFTER, help="finish each on all hosts before the next")
    for each in (keygen, rotate):
        each.add_argument(
            "--key-file", metavar="FILE", help="default: the config's, or cluster.key beside it"
        )


def execute(args: argparse.Namespace) -> int:
    from ftd.daemon import keys

    if args.action == "check":
        _check(args.config if args.file is None else args.file)
        return exit_codes.FINISHED
    path = args.key_file or _key_file(args.config)
    if args.action == "keygen":
        keys.create_key(path)
        say(f"made {path}; copy it to every host with its owner and mode")
        say("a daemon uses it once its config has a [cluster] table, and it has been restarted")
    else:
        keys.rotate(path, args.step)
        say(f"{path} {_AFTER[args.step]}")
    say(_describe_keys(path))
    return exit_codes.FINISHED


def _check(given: str | None) -> None:
    from ftd.daemon.config import SYSTEM_CONFIG, find_config, load_config
    from ftd.daemon.keys import permission_problem, service_access_problem

    path = find_config(given)
    if path is None:
        say(f"there is no {SYSTEM_CONFIG}, so the defaults hold")
        return
    config = load_config(path)
    summary = "no [cluster], so each job gossips by itself"
    if config.cluster:
        summary = _describe_keys(config.cluster.key_file)
        if problem := permission_problem(config.cluster.key_file):
            warn(problem)
        if str(path) == SYSTEM_CONFIG and (
            problem := service_access_problem(config.cluster.key_file)
        ):
            raise FtdError(problem)
    if (command := config.incidents.command) and not shutil.which(command[0]):
        raise FtdError(f"{path}: incidents.command: {command[0]} is not a program that can be run")
    say(f"{path} is valid: host {config.node_name}; {summary}")


def _key_file(given: str | None) -> str:
    from pathlib import Path

    from ftd.daemon.config import KEY_FILE, SYSTEM_CONFIG, find_config, load_config

    path = find_config(given)
    cluster = load_config(path).cluster if path else None
    return cluster.key_file if cluster else str(Path(path or SYSTEM_CONFIG).with_name(KEY_FILE))


def _describe_keys(path: str) -> str:
    from ftd.daemon.keys import load_keys
    from ftd.protocol.sealing import key_id

    first, *others = (key_id(key).hex() for key in load_keys(path))
    return f"key id {first} seals" + "".join(f", {other} is accepted" for other in others)
