"""Serves `ftd checkpoint now`, `ftd stop` and `ftd stacks`."""

from collections.abc import Sequence

import structlog
import trio

from ftd.daemon.callers import LOGGED_COST, Caller
from ftd.daemon.session import Session
from ftd.errors import FtdError
from ftd.protocol.control import JobReply, JobRequest

log = structlog.get_logger()


async def serve_job_request(
    request: JobRequest, caller: Caller, visible: Sequence[Session]
) -> None:
    """Passes the request to its job, and replies when it is done. Gives up if the caller does."""
    # By owner too, since any user can copy a job's id.
    owner = caller.uid if request.owner is None else request.owner
    sessions = [s for s in visible if (s.job.view.state.job, s.uid) == (request.job, owner)]
    if not sessions:
        raise FtdError("you have no such job on this host; `ftd status` lists those you have")
    session = max(sessions, key=lambda s: s.job.is_member)
    caller.quota.spend(LOGGED_COST)
    log.info("job request", request=request.kind, job=request.job, uid=caller.uid)

    async def give_up_with_the_caller() -> None:
        await trio.lowlevel.wait_readable(caller.socket)
        nursery.cancel_scope.cancel()

    with trio.move_on_after(request.timeout):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(give_up_with_the_caller)
            stacks = await session.run_request(request.kind)
            nursery.cancel_scope.cancel()
            if (status := session.status()) is not None:
                with trio.CancelScope(shield=True):  # a send has its own deadline
                    return await caller.reply(JobReply(status, stacks))
    note = f" ({session.job.orders.note})" if session.job.orders.note else ""
    raise FtdError(
        f"the job has not finished the request after {request.timeout:g} s{note}; "
        "`ftd status` shows what it is doing"
    )
