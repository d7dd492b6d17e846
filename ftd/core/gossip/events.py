"""Events that go into a gossip node, and effects that come out."""

from msgspec import Struct

from ftd.protocol.gossip import Address, Drain, Host, HostInfo, Packet, State


class Tick(Struct, frozen=True):
    """The node's deadline may have come."""


class PacketReceived(Struct, frozen=True):
    packet: Packet
    source: Address


class Called(Struct, frozen=True):
    """A request came over TCP. The effects hold at most one `Reply` to it."""

    request: Packet | State


class Meet(Struct, frozen=True):
    """Join the pool of the host at this address, which becomes a seed."""

    address: Address


class ProbeHost(Struct, frozen=True):
    """Probe this host now, as a stalled job is waiting to know whether it is alive."""

    name: str


class Publish(Struct, frozen=True):
    """Tell the pool what this host now says about itself."""

    info: HostInfo


class MergeDrain(Struct, frozen=True):
    """An operator drained or undrained a host."""

    drain: Drain


class Leave(Struct, frozen=True):
    """Tell the pool that this host is going, so that nobody has to suspect it."""


class SendPacket(Struct, frozen=True):
    address: Address
    packet: Packet
    reason: str


class Call(Struct, frozen=True):
    """Make a request over TCP. Exactly one `Answered` must follow, also on failure."""

    address: Address
    request: Packet | State
    reason: str


class Answered(Struct, frozen=True):
    """The end of a `Call`. `reply` is None if it failed."""

    call: Call
    reply: Packet | State | None


class Reply(Struct, frozen=True):
    reply: Packet | State


class HostChanged(Struct, frozen=True):
    host: Host
    previous: Host | None
    reason: str


class HostForgotten(Struct, frozen=True):
    name: str


class DrainChanged(Struct, frozen=True):
    drain: Drain


class Trouble(Struct, frozen=True):
    """A warning for the operator. `problem` is one of a few fixed phrases."""

    problem: str
    detail: str


Event = Tick | PacketReceived | Called | Answered | Meet | ProbeHost | Publish | MergeDrain | Leave
Effect = SendPacket | Call | Reply | HostChanged | HostForgotten | DrainChanged | Trouble
