"""Kinds of argument that several commands take."""

import argparse

from ftd.units import parse_seconds

DEFAULT_STORE = "ftd-store"


def duration(value: str) -> float:
    try:
        return parse_seconds(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_stored_job_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="STORE/JOB", help="a directory, or s3://BUCKET/PREFIX/JOB")


def add_hosts_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "hosts",
        metavar="HOSTS",
        nargs="+",
        help="names as `ftd status` shows them, or lists such as 'gpu[01-08],gpu12'",
    )
