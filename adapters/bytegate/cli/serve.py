"""`bytegate serve` puts a model behind a port."""

import logging
import signal
from contextlib import suppress

import bytegate
from bytegate.checks import require_extra
from bytegate.cli.files import read_text
from bytegate.cli.options import Serve, given
from bytegate.cli.terminal import Status, say
from bytegate_grammars.errors import UsageError


def run(flags: Serve) -> Status:
    require_extra("serve", "starlette", "uvicorn")
    from bytegate.serving import listening
    from bytegate.serving.server import is_loopback

    host = flags.host
    if not (flags.api_key or is_loopback(host)):
        raise UsageError(f"On {host!r} others could use the model: set BYTEGATE_API_KEY, or give --api-key.")
    defaults = flags.call_options()
    template = flags.chat_template and read_text(flags.chat_template)
    with (
        suppress(KeyboardInterrupt),
        listening.listen(host, flags.port) as socket,  # A port that is taken shows before the model loads.
        flags.load(chat_template=template) as model,
    ):
        app = bytegate.asgi_app(
            model,
            api_key=flags.api_key,
            hosts=[host, *(flags.allow_host or ())],
            origins=flags.allow_origin or (),
            defaults=defaults,
            **given(max_requests=flags.max_requests, max_body_bytes=flags.max_body_bytes),
        )
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        logging.getLogger("bytegate").setLevel(logging.INFO)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        address = f"[{host}]" if ":" in host else host
        say(f"Serving {flags.model} at http://{address}:{socket.getsockname()[1]}/v1")
        listening.run(app, socket)
    return Status.OK
