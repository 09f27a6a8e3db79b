"""`bytegate serve`: a model behind a port."""

import logging
import signal
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

import bytegate
from bytegate.cli.files import read_text
from bytegate.cli.terminal import Status, say
from bytegate_grammars.errors import UsageError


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
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let pages from there call it; repeat it for each.")
    ] = None,
    max_requests: Annotated[int | None, Option(metavar="N", help="In flight at once; 256.", min=1)] = None,
    chat_template: Annotated[str | None, Option(metavar="FILE", help="In place of the model's.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="For requests without one.")] = None,
    thinking: Annotated[int | None, Option(metavar="N", help="Default tokens of reasoning.", min=0)] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="Default length of a reply.", min=1)] = None,
    temperature: Annotated[float | None, Option(metavar="X", help="Default for sampling.")] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Default for sampling.")] = None,
    top_p: Annotated[float | None, Option(metavar="X", help="Default for sampling.")] = None,
    min_p: Annotated[float | None, Option(metavar="X", help="Default for sampling.")] = None,
    repeat_penalty: Annotated[float | None, Option(metavar="X", help="Default for sampling.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default for sampling.", min=0)] = None,
    no_describe: Annotated[
        bool, Option("--no-describe", help="By default, add no words to a prompt.")
    ] = False,
    no_repair: Annotated[bool, Option("--no-repair", help="By default, use the plain mask.")] = False,
    n_ctx: Annotated[int | None, Option(metavar="N", help="Tokens of context, for all.", min=1)] = None,
    parallel: Annotated[int | None, Option(metavar="N", help="Requests in one pass.", min=1)] = None,
    n_threads: Annotated[int | None, Option(metavar="N", help="CPU threads.", min=1)] = None,
    n_gpu_layers: Annotated[int | None, Option(metavar="N", help="Layers on the GPU; -1 for all.")] = None,
) -> Status:
    """Serve OpenAI's and Anthropic's APIs.

    \b
      bytegate serve model.gguf
      BYTEGATE_API_KEY=secret bytegate serve model.gguf --host 0.0.0.0
    """
    from bytegate.checks import require_extra

    require_extra("serve", "starlette", "uvicorn")
    from bytegate.matching.sampling import Sampling
    from bytegate.serving.access import is_loopback
    from bytegate.serving.listening import listen, run

    if not (api_key or is_loopback(host)):
        raise UsageError(f"On {host!r} others could use the model: set BYTEGATE_API_KEY, or give --api-key.")
    defaults = _given(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repeat_penalty=repeat_penalty
    )
    Sampling(**defaults)  # Before the model loads.
    defaults |= _given(system=system, thinking=thinking, max_tokens=max_tokens, seed=seed)
    defaults |= {name: False for name, is_off in (("describe", no_describe), ("repair", no_repair)) if is_off}
    loading = _given(n_ctx=n_ctx, parallel=parallel, n_threads=n_threads, n_gpu_layers=n_gpu_layers)
    loading["chat_template"] = chat_template and read_text(chat_template)
    with suppress(KeyboardInterrupt), listen(host, port) as door, bytegate.load(model, **loading) as loaded:
        app = bytegate.asgi_app(
            loaded,
            api_key=api_key,
            hosts=[host, *(allow_host or ())],
            origins=allow_origin or (),
            defaults=defaults,
            **_given(max_requests=max_requests),
        )
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        logging.getLogger("bytegate").setLevel(logging.INFO)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        say(f"Serving {model} at http://{f'[{host}]' if ':' in host else host}:{door.getsockname()[1]}/v1")
        run(app, door)
    return Status.OK


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
