"""`ftd config`: checks the daemon's config, and makes and rotates the cluster key."""

import argparse
import shutil
from pathlib import Path

from ftd.cli.common.output import say, warn
from ftd.daemon import config as daemon_config
from ftd.daemon import keys
from ftd.daemon.config import KEY_FILE, find_config, load_config
from ftd.errors import FtdError
from ftd.protocol.sealing import key_id

_EVERYWHERE = "copy it to every host with its owner and mode, and run `systemctl reload ftd` there"
_AFTER = {
    "add": f"now also accepts a new key; {_EVERYWHERE}; then run `ftd config rotate promote`",
    "promote": f"now signs with the new key; {_EVERYWHERE}; then run `ftd config rotate retire`",
    "retire": f"now holds only the new key; {_EVERYWHERE}",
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


def execute(args: argparse.Namespace) -> None:
    if args.action == "check":
        _check(args.config if args.file is None else args.file)
        return
    path = args.key_file or _key_file(args.config)
    if args.action == "keygen":
        keys.create_key(path)
        say(f"made {path}; copy it to every host with its owner and mode")
        say("a daemon uses it once its config has a [cluster] table, and it has been restarted")
    else:
        keys.rotate(path, args.step)
        say(f"{path} {_AFTER[args.step]}")
    say(_describe_keys(path))


def _check(given: str | None) -> None:
    path, system = find_config(given), daemon_config.SYSTEM_CONFIG
    if path is None:
        say(f"there is no {system}, so the defaults apply")
        return
    config = load_config(path)
    summary = "no [cluster] table, so hosts gossip only within each job"
    if config.cluster:
        summary = _describe_keys(key_file := config.cluster.key_file)
        if problem := keys.permission_problem(key_file):
            warn(problem)
        if path == system and (problem := keys.service_access_problem(key_file)):
            raise FtdError(problem)
    if (command := config.incidents.command) and not shutil.which(command[0]):
        raise FtdError(f"{path}: incidents.command: {command[0]} is not a program that can be run")
    say(f"{path} is valid: host {config.node_name}; {summary}")


def _key_file(given: str | None) -> str:
    path = find_config(given)
    cluster = load_config(path).cluster if path else None
    beside_config = Path(path or daemon_config.SYSTEM_CONFIG).with_name(KEY_FILE)
    return cluster.key_file if cluster else str(beside_config)


def _describe_keys(path: str) -> str:
    first, *others = (key_id(key).hex() for key in keys.load_keys(path))
    return f"signing with key {first}" + "".join(f", also accepting {other}" for other in others)
