"""The daemon's log: one logfmt line per event, on standard error."""

import logging
import os
import sys
from contextlib import suppress

import structlog
from structlog.typing import EventDict

from ftd.text import one_line

MAX_FIELD_CHARACTERS = 4000
_SYSLOG_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


class _Stderr:
    """A structlog logger that ignores failed writes."""

    def write(self, line: str) -> None:
        with suppress(OSError):  # a closed terminal must not end the daemon
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    debug = info = warning = error = exception = critical = write


def configure_log(level: str) -> None:
    """Sets up structlog. Lines for the journal get a priority prefix, and no timestamp."""
    logfmt = structlog.processors.LogfmtRenderer(
        key_order=["timestamp", "level", "event"], drop_missing=True, bool_as_flag=False
    )
    threshold, journal = logging.getLevelNamesMapping()[level.upper()], _is_journal()

    def render(logger: object, method: str, event: EventDict) -> str:
        fields = {
            key: one_line(value[-MAX_FIELD_CHARACTERS:]) if isinstance(value, str) else value
            for key, value in event.items()
        }
        if not journal:
            return logfmt(logger, method, fields)
        del fields["timestamp"]
        return f"<{_SYSLOG_PRIORITIES[fields.pop('level')]}>{logfmt(logger, method, fields)}"

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=lambda *_: _Stderr(),
    )


def _is_journal() -> bool:
    """Whether stderr is the journal. Processes that write elsewhere inherit the variable too."""
    with suppress(OSError):
        found = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"
    return False
