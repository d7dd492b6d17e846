"""`ftd undrain`."""

import argparse
import time

from ftd import exit_codes
from ftd.cli.common.arguments import add_hosts_argument
from ftd.cli.common.client import add_socket_option, fetch_statuses
from ftd.cli.common.output import WARNING, say
from ftd.cli.maintenance.orders import (
    describe_absent,
    give_orders,
    hosts_that,
    named_hosts,
    wait_for_orders,
)
from ftd.protocol.control import DrainRequest

TIMEOUT_S = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add_hosts_argument(parser)
    add_socket_option(parser)
    parser.epilog = "This also ends the cool-down of a host that a job has put out."


def execute(args: argparse.Namespace) -> int:
    statuses = fetch_statuses(args.socket, partial=False)
    hosts = named_hosts(args.hosts, statuses)
    orders = give_orders(statuses, hosts, DrainRequest("", drained=False))
    wait_for_orders(orders, time.monotonic() + TIMEOUT_S)
    silent = [order for order in orders if not order.confirmed]
    unhealthy = {
        order.host: order.record.info
        for order in orders
        if order.confirmed and order.record and order.record.info.health != "healthy"
    }
    if back := set(hosts) - {order.host for order in silent} - unhealthy.keys():
        them = "it" if len(back) == 1 else "them"
        say(f"{hosts_that(back, 'is', 'are')} undrained, and jobs may use {them}")
    for verdict in sorted({(info.health, info.problem) for info in unhealthy.values()}):
        alike = [host for host, info in unhealthy.items() if (info.health, info.problem) == verdict]
        state = ": ".join(filter(None, verdict))
        say(f"{hosts_that(alike, 'is', 'are')} undrained, but still {state}", WARNING)
    for absent, alone in describe_absent(silent):
        say(f"{absent}; {'it is' if alone else 'they are'} undrained once in touch", WARNING)
    return exit_codes.FINISHED
