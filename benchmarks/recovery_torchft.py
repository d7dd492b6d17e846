"""A torchft replica's manager. Imported only in torchft's own environment."""

import socket
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import torchft.manager
from torch.distributed import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing import http_transport

LOOPBACK = "127.0.0.1"


class _LoopbackTransport(http_transport.HTTPTransport):
    def address(self) -> str:
        return f"http://{LOOPBACK}:{self._server.socket.getsockname()[1]}/checkpoint/"


def _listen_on_loopback_only() -> None:
    """torchft listens on every interface, and has no option for it."""
    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **given: server(**given | {"bind": f"{LOOPBACK}:0"})
    http_transport._IPv6HTTPServer = lambda _, handler: ThreadingHTTPServer((LOOPBACK, 0), handler)


@contextmanager
def loopback_manager(name, model, optimizer, timeout):
    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    _listen_on_loopback_only()
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    manager = Manager(
        pg=ProcessGroupGloo(timeout=timeout),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
        timeout=timeout,
        connect_timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=LOOPBACK,
        store_port=store.port,
        replica_id=name,
        hostname=LOOPBACK,
        checkpoint_transport=_LoopbackTransport(timeout=timeout, num_chunks=0),
    )
    try:
        yield manager
    finally:
        manager.shutdown(wait=False)
