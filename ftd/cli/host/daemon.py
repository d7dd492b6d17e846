"""`ftd daemon`."""

import argparse
import os
from typing import TYPE_CHECKING

from ftd import exit_codes
from ftd.protocol.signals import leave_signals_to_the_launcher
from ftd.sockets import SOCKET_VARIABLE

if TYPE_CHECKING:
    from ftd.daemon.config import Config


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="a TOML file, read again on SIGHUP (default: /etc/ftd/ftd.toml, if it exists)",
    )
    parser.add_argument(
        "--socket",
        metavar="PATH",
        help=f"where to listen (default: ${SOCKET_VARIABLE}, the file's, or /run/ftd/ftd.sock)",
    )
    parser.add_argument(
        "--node-name",
        metavar="NAME",
        help="this host's name in the cluster (default: the file's, or the host name)",
    )
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)


def execute(args: argparse.Namespace) -> int:
    if args.private:
        leave_signals_to_the_launcher()  # before the imports, which take a while

    import trio

    from ftd.daemon.process import run_daemon, run_private_daemon

    if args.private:
        trio.run(run_private_daemon, _read_config(args))
    else:
        trio.run(run_daemon, lambda: _read_config(args))
    return exit_codes.FINISHED


def _read_config(args: argparse.Namespace) -> "Config":
    from msgspec.structs import replace

    from ftd.daemon.config import Config, find_config, load_config

    path = args.config if args.private else find_config(args.config)
    config = Config() if path is None else load_config(path)
    config = replace(
        config,
        socket=args.socket or os.environ.get(SOCKET_VARIABLE) or config.socket,
        node_name=args.node_name or config.node_name,
    )
    if args.private:  # it may run inside some other service, whose directory is not its own
        return replace(config, shared=False)
    if not config.state_file and (folder := os.environ.get("STATE_DIRECTORY", "").split(":")[0]):
        return replace(config, state_file=os.path.join(folder, "state.json"))
    return config
