"""This runs `bytegate serve` in uvicorn, and adds what uvicorn leaves to a proxy or a supervisor."""

import faulthandler
import socket
import sys
from typing import Any

import uvicorn

from bytegate_grammars import limits
from bytegate_grammars.errors import UsageError

_GRACE_SECONDS = 5  # For requests to finish in. Docker kills a container 10 s after its SIGTERM.
_EXIT_SECONDS = 3  # More, for the process to end in.
_SWITCH_SECONDS = 0.0005  # Beside a busy thread, each native call of a pass waits this long for the GIL.
_TICKS = 10  # Of uvicorn's, in a second.


def listen(host: str, port: int) -> socket.socket:
    try:
        door = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
    # Connections inherit it. Without it, a reply's second write waits 40 ms for the client's ACK.
    door.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return door


def run(app: Any, door: socket.socket) -> None:
    """Serves until a signal comes, ends what is in flight, and raises that signal again."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=_GRACE_SECONDS)
    Uvicorn(config).run([door])


class Uvicorn(uvicorn.Server):
    _idle: frozenset[tuple[Any, Any]] = frozenset()  # Connections, each with its last request.

    async def on_tick(self, counter: int) -> bool:
        """uvicorn would wait for ever for a request's headers, until the process had no sockets left."""
        if counter % (limits.STALL_SECONDS * _TICKS) == 0:
            cycles = [(each, getattr(each, "cycle", None)) for each in self.server_state.connections]
            idle = frozenset((each, cycle) for each, cycle in cycles if not cycle or cycle.response_complete)
            for connection, _ in idle & self._idle:
                connection.transport.close()
            self._idle = idle
        return await super().on_tick(counter)

    def handle_exit(self, *arguments: Any) -> None:
        """A thread that is stuck in native code would keep the process alive. This timer needs no GIL."""
        faulthandler.dump_traceback_later(_GRACE_SECONDS + _EXIT_SECONDS, exit=True)
        super().handle_exit(*arguments)
