"""Wires a launcher together, and runs it until its daemon says that the job is over."""

import dataclasses
import os
import resource
import secrets
import tempfile
from collections.abc import Callable
from functools import partial

import trio

from ftd.cell import Cell
from ftd.exit_codes import FAILED, INTERRUPTED
from ftd.launcher.console import Console, say
from ftd.launcher.context import LauncherContext
from ftd.launcher.control.daemon_link import DaemonLink
from ftd.launcher.control.facts_feed import FactsFeed
from ftd.launcher.control.peer_links import PeerLinks
from ftd.launcher.control.store_requests import StoreRequests
from ftd.launcher.health_check import follow_health_checks
from ftd.launcher.notices import NoticeQueue
from ftd.launcher.processes.forkserver_client import ForkServerClient
from ftd.launcher.rendezvous.copied_job import CopiedJobGuard
from ftd.launcher.rendezvous.discovery import JobDiscovery
from ftd.launcher.rendezvous.endpoint import JobIdentity, check_before_creating, check_endpoint
from ftd.launcher.rendezvous.last_seen import LastSeenGuard
from ftd.launcher.rendezvous.open_job import LaunchOptions, find_start, listen, open_job
from ftd.launcher.signals import handle_signals
from ftd.launcher.snapshots.buffers import Buffers
from ftd.launcher.snapshots.key_digests import KeyDigestCache
from ftd.launcher.snapshots.uploads import follow_uploads
from ftd.launcher.torchrun.environment import job_environment
from ftd.launcher.torchrun.logs import Logs
from ftd.launcher.trainers.group import TrainerGroup
from ftd.launcher.trainers.inspection import answer_inspections, watch_for_work
from ftd.protocol.control import LauncherHello
from ftd.protocol.forkserver import Prepare
from ftd.protocol.job.facts import STOP_COMMAND, HostFacts
from ftd.protocol.job.launcher import (
    Append,
    Invocation,
    LauncherEvent,
    LauncherOrder,
    LedgerSeen,
    Orders,
    Poll,
    PostClaim,
    Send,
)
from ftd.protocol.records import Address, Member, View
from ftd.protocol.secure import derive
from ftd.store.base import Store
from ftd.store.ledger import Ledger
from ftd.store.opening import join_location, open_store

FAREWELL_S = 1
LAST_DELETES_S = 60


async def launch(options: LaunchOptions) -> int:
    name = options.node_name
    # Jobs without an id share one note, as only the store can tell which of them this run is.
    note = LastSeenGuard(options.store, options.run_id, partial(say, name))
    await note.wait_for_store(options.settings.store_timeout)
    if options.family is not None:
        finder = JobDiscovery(options.store, options.family, name, partial(say, name))
        run_id = await finder.find(options.endpoint, options.settings.join_timeout)
        options = dataclasses.replace(options, run_id=run_id)
    async with open_store(join_location(options.store, options.run_id)) as store:
        ledger, resume_from = Ledger(store), options.settings.resume_from
        if options.endpoint is not None and await ledger.find() is None:
            prefix = options.family.prefix if options.family else ""
            mine = JobIdentity(options.run_id, "", store.location, name, prefix)
            await check_before_creating(options.store, options.endpoint, mine)
        view, key = await open_job(store, ledger, options.run_id, resume_from, partial(say, name))
        start = await find_start(store, view, resume_from)
        with (
            trio.socket.from_stdlib_socket(listen(options, view)) as listener,
            tempfile.TemporaryDirectory(prefix="ftd-run-") as scratch,
            Logs(options.logs, options.run_id, name, options.role, partial(say, name)) as logs,
        ):
            address = listener.getsockname()[:2]
            nonce = secrets.token_hex(8)
            script = ascii(os.path.basename(options.script.program or options.script.words[0]))[
                1:-1
            ]
            me = Member(
                name, nonce, address, options.nproc, options.node_rank, options.role, script
            )
            # A job without an id is run once, so any end in its ledger is this host's too.
            first_seq = 0 if options.family else view.head.seq
            invocation = Invocation(
                me, options.settings, store.location, first_seq, start, options.launch
            )
            launcher = Launcher(options, invocation, store, ledger, view, key, scratch, logs)
            async with note.kept(store.location, launcher.view):
                return await launcher.run(listener)


def _processes(options: LaunchOptions, me: Member, say: Callable[[str], None]) -> ForkServerClient:
    # A coordinator has two connections to every host, and the workers' store a few to each rank.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 4 * options.settings.nnodes[1] * (1 + me.nproc) + 64 * me.nproc + 256
    if 0 <= soft < needed:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
        )
    script = options.script
    plan = Prepare(script.kind, script.command(0)[0], options.warm, open_files=soft)
    return ForkServerClient(
        job_environment(me, options.run_id, options.settings, options.signals), plan, say
    )


class Launcher:
    def __init__(
        self,
        options: LaunchOptions,
        invocation: Invocation,
        store: Store,
        ledger: Ledger,
        view: View,
        key: bytes,
        scratch: str,
        logs: Logs,
    ) -> None:
        me = invocation.member
        self._options, self._invocation, self._key = options, invocation, key
        self._say = partial(say, me.name)
        self._code, self._started_at = INTERRUPTED, trio.current_time()
        self._daemon = DaemonLink(options.socket, me.name, self._say)
        self._clerk = StoreRequests(me.nonce, store, ledger, self._say)
        buffers = Buffers(me.nproc, lambda holdings: self._host.update_facts(holdings=holdings))
        links = PeerLinks(
            me, key, ledger, buffers, self._daemon.tell, lambda *why: self._trainers.fail(*why)
        )
        self._host: LauncherContext = LauncherContext(
            me=me,
            settings=options.settings,
            script=options.script,
            placement=options.placement,
            logs=logs,
            signals=options.signals,
            shutdown_timeout=options.shutdown_timeout,
            daemon_socket=options.socket,
            trainer_socket=f"ftd-{me.nonce}",
            scratch=scratch,
            facts=Cell(HostFacts()),
            orders=Cell(Orders()),
            view=Cell(view),
            store=store,
            buffers=buffers,
            audits=KeyDigestCache(),
            notices=NoticeQueue(
                self._say, lambda notices: self._host.update_facts(notices=notices)
            ),
            links=links,
            processes=_processes(options, me, self._say),
            say=self._say,
        )
        self._trainers: TrainerGroup = TrainerGroup(self._host, options.master_port)
        host, announcer = self._host, Console(invocation, view)
        self.view, self._kinship = host.view, CopiedJobGuard(store, host.view, key, links.send)
        ledger.on_news = host.view.set
        host.view.watchers += [lambda view: self._daemon.tell(LedgerSeen(view)), announcer.saw]
        self._feed = FactsFeed(self._daemon.tell)
        # The buffers first: the daemon may count on all that a stopped host says it holds.
        host.facts.watchers += [
            lambda f: buffers.follow(f.trainers == "running"),
            self._feed.changed,
        ]
        host.orders.watchers += [
            lambda o: buffers.retain(o.retention, o.generation),
            announcer.ordered,
        ]
        host.orders.watchers += [self._heed_dismissal, self._answer_audit]
        host.view.watchers.append(host.notices.saw)
        for cell in (host.facts, host.orders):
            cell.watchers.append(lambda _: announcer.protected(host.facts.value, host.orders.value))
        host.processes.ready.watchers.append(lambda ready: host.update_facts(warm=ready))

    async def run(self, listener: trio.socket.SocketType) -> int:
        host = self._host
        self._say(f"job {self._options.run_id} at {host.store.location}")
        async with trio.open_nursery() as self._nursery:
            start = self._nursery.start_soon
            await self._nursery.start(host.links.run, listener)
            start(handle_signals, host, self._nursery.cancel_scope)
            start(follow_health_checks, host)
            start(watch_for_work, host, self._trainers.stage)
            start(answer_inspections, host)
            start(self._daemon.run, self._hello, self._obey, self._is_training)
            start(self._feed.run)
            start(host.processes.run)
            start(self._trainers.run)
            start(follow_uploads, host.store, host.buffers, host.orders, self._uploaded)
            start(self._kinship.prove)
            start(self._clerk.write_heartbeats, host.orders)
            start(self._clerk.collect_garbage, host.orders, host.view)
            if self._options.endpoint is not None:
                start(self._check_endpoint, self._options.endpoint)
            await self._see_it_through()
            self._nursery.cancel_scope.cancel()
        if self._code == FAILED:
            self._trainers.pass_on_root_cause()
        return self._code

    async def _check_endpoint(self, endpoint: Address) -> None:
        host, family = self._host, self._options.family
        state, prefix = host.view.value.state, family.prefix if family else ""
        mine = JobIdentity(state.name, state.job, host.store.location, host.me.name, prefix)
        await check_endpoint(self._options.store, endpoint, mine, self._say)

    async def _see_it_through(self) -> None:
        host = self._host
        leaving = (await host.orders.until(lambda orders: orders.exit)).exit
        assert leaving is not None
        self._code = leaving.code
        if leaving.message:
            self._say(leaving.message)
        with trio.move_on_after(FAREWELL_S):
            await host.links.flush()
        with trio.move_on_after(LAST_DELETES_S):
            await self._clerk.delete_pruned()

    def _heed_dismissal(self, orders: Orders) -> None:
        if orders.dismissed and not self._host.facts.value.exiting:
            self._say("`ftd stop`: leaving once the state is safe")
            self._host.update_facts(exiting=STOP_COMMAND)

    def _answer_audit(self, orders: Orders) -> None:
        host, generation = self._host, self._host.view.value.generation
        if generation and orders.audit != host.facts.value.audit:
            ranks = generation.ranks().get(host.me.nonce, range(0))
            host.update_facts(audit=orders.audit, audited=host.audits.answer(orders.audit, ranks))

    def _uploaded(self, progress: object) -> None:
        self._host.update_facts(upload=progress)

    def _is_training(self) -> bool:
        facts = self._host.facts.value
        return facts.trainers == "running" and facts.failure is None

    def _hello(self) -> LauncherHello:
        host = self._host
        return LauncherHello(
            invocation=self._invocation,
            gossip_key=derive(self._key, b"gossip"),
            view=host.view.value,
            facts=host.facts.value,
            orders=host.orders.value,
            uptime_s=trio.current_time() - self._started_at,
        )

    def _obey(self, order: LauncherOrder, answer: Callable[[LauncherEvent], None]) -> None:
        async def serve(request: Append | Poll | PostClaim) -> None:
            answer(await self._clerk.serve(request))

        if isinstance(order, Orders):
            self._host.orders.set(order)
        elif isinstance(order, Send):
            self._kinship.send(order.to, order.message)
        else:
            self._nursery.start_soon(serve, order)
