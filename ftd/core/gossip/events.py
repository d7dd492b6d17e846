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
    address: Address


class ProbeHost(Struct, frozen=True):
    name: str


class Publish(Struct, frozen=True):
    info: HostInfo


class MergeDrain(Struct, frozen=True):
    drain: Drain


class Leave(Struct, frozen=True):
    pass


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
    """Something for the operator. `problem` is one of a few fixed phrases."""

    problem: str
    detail: str


Event = Tick | PacketReceived | Called | Answered | Meet | ProbeHost | Publish | MergeDrain | Leave
Effect = SendPacket | Call | Reply | HostChanged | HostForgotten | DrainChanged | Trouble
