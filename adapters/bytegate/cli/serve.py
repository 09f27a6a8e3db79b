"""`bytegate serve`: a model behind a port."""

import signal
import socket
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

import bytegate
from bytegate.cli.terminal import Status, say
from bytegate_grammars.errors import UsageError

_GRACE_SECONDS = 5  # Docker kills a container 10 s after its SIGTERM.


def serve(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A GGUF file, org/repo:file.gguf, or a transformers folder or id."),
    ],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, it needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="BYTEGATE_API_KEY", help="What clients must send.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name of this server; repeat it for each.")
    ] = None,
    max_requests: Annotated[int | None, Option(metavar="N", help="In flight at once; 256.", min=1)] = None,
    n_ctx: Annotated[int | None, Option(metavar="N", help="Tokens of context, for all.", min=1)] = None,
    parallel: Annotated[int | None, Option(metavar="N", help="Requests in one pass.", min=1)] = None,
    n_threads: Annotated[int | None, Option(metavar="N", help="CPU threads.", min=1)] = None,
    n_gpu_layers: Annotated[int | None, Option(metavar="N", help="Layers on the GPU; -1 for all.")] = None,
) -> Status:
    """Serve OpenAI's Chat Completions and Responses APIs.

    \b
      bytegate serve model.gguf
      BYTEGATE_API_KEY=secret bytegate serve model.gguf --host 0.0.0.0
    """
    from bytegate.extras import require_extra

    require_extra("serve", "starlette", "uvicorn")
    import uvicorn

    from bytegate.serving.server import is_loopback

    if not (api_key or is_loopback(host)):
        raise UsageError(f"On {host!r} others could use the model: set BYTEGATE_API_KEY, or give --api-key.")
    runtime = _given(n_ctx=n_ctx, parallel=parallel, n_threads=n_threads, n_gpu_layers=n_gpu_layers)
    # uvicorn ends what is in flight, and then raises the signal again.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        _listening(host, port) as door,
        bytegate.load(model, **runtime) as loaded,
    ):
        hosts = [host, *(allow_host or ())]
        app = bytegate.asgi_app(loaded, api_key=api_key, hosts=hosts, **_given(max_requests=max_requests))
        say(f"Serving {model} at http://{f'[{host}]' if ':' in host else host}:{door.getsockname()[1]}/v1")
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=_GRACE_SECONDS)
        uvicorn.Server(config).run([door])
    return Status.OK


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
