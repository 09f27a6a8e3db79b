"""Opening a GGUF model, and making a context in which many sequences share one cache."""

import ctypes
import inspect
import math
import os
import weakref
from functools import partial
from typing import Any, cast

import llama_cpp
from llama_cpp import Llama
from llama_cpp._internals import LlamaContext

from bytegate.checks import check_counts, check_names, out_of_range
from bytegate.decoding.runtime import DEFAULT_CONTEXT, Runtime
from bytegate.runtimes.llamacpp.runtime import LlamaRuntime, holding, is_on_cpu, is_recurrent
from bytegate.runtimes.long_rope import LongRopeRuntime
from bytegate.vocab.gguf import check_gguf
from bytegate.vocab.llamacpp import quiet
from bytegate_grammars import limits
from bytegate_grammars.errors import Option, UsageError

_ATTENTION_TILE = 64  # Tokens. With under one for every two threads, a CPU's attention is slower.
_DEFAULT_PARALLEL = 32
_DEFAULT_PARALLEL_RECURRENT = 4  # Each sequence has a state of its own, which can take 100 MB.
_NOT_FOR_US = {  # They steer Llama's own loop, which we do not run.
    "seed": "pass it to each call",
    "chat_format": "pass chat_template=",
    "chat_handler": "pass chat_template=, or mmproj= for images",
    **dict.fromkeys(
        ["draft_model", "last_n_tokens_size", "logits_all", "spm_infill", "tokenizer"], "leave it out"
    ),
}


class _Untemplated(Llama):
    """`Llama` fails on a chat template that it cannot compile, and we use none of its."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "metadata":
            value = {
                key: text for key, text in value.items() if not key.startswith("tokenizer.chat_template")
            }
        super().__setattr__(name, value)


def open_gguf(
    path: str, *, n_ctx: int | None = None, parallel: int | None = None, **options: Any
) -> tuple[Llama, Runtime]:
    """`options` are `Llama`'s."""
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() & _NOT_FOR_US:
        raise UsageError(f"{name}= would have no effect in load(): {_NOT_FOR_US[name]}.")
    check_names(options, [*list(inspect.signature(Llama).parameters)[1:-1], "parallel"])
    check_counts(0, n_ctx=n_ctx)
    check_counts(
        **{name: options.get(name) for name in ("n_threads", "n_threads_batch", "n_batch", "n_ubatch")}
    )
    if n_ctx and n_ctx > limits.CONTEXT:
        raise out_of_range("n_ctx", n_ctx, f"at most {limits.CONTEXT:,}")
    check_gguf(path)
    threads = options.get("n_threads") or _default_threads()
    n_batch = options.get("n_batch", options.get("n_ubatch", 512))  # A pass is as large as the lesser.
    sizes = {"n_threads": threads, "n_threads_batch": threads, "n_batch": n_batch, "n_ubatch": n_batch}
    is_sized = bool(options.keys() & {"n_batch", "n_ubatch"})
    options = {"verbose": False, **sizes, **options}
    with quiet(options["verbose"]) as errors:
        try:
            llm = _Untemplated(path, n_ctx=n_batch, **{"flash_attn": True, **options})
        except (ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"llama.cpp cannot load {path}: {' '.join(errors) or error}") from None
        llm._ctx._exit_stack.close()  # This context serves one sequence only.
    # At exit, before llama_cpp's own functions are torn down. A strong reference would keep it until then.
    weakref.finalize(llm, _close_if_alive, weakref.ref(llm))
    trained = llama_cpp.llama_model_n_ctx_train(llm.model)
    try:
        size = trained if n_ctx == 0 else n_ctx or min(trained, DEFAULT_CONTEXT)
        open_context = partial(shared_context, llm, parallel=parallel, flash_attn=options.get("flash_attn"))
        runtime: Runtime = LlamaRuntime(llm, open_context(size), owned=llm)
        if (switch := _long_rope_switch(llm)) and switch < runtime.n_ctx:
            runtime = LongRopeRuntime(LlamaRuntime(llm, open_context(switch)), runtime, switch)
        elif is_on_cpu(llm) and not is_sized:
            runtime.full_speed = _ATTENTION_TILE * math.ceil(llm.n_threads_batch / 2)
        return llm, runtime
    except BaseException:
        llm.close()
        raise


def _close_if_alive(reference: weakref.ref[Llama]) -> None:
    if (llm := reference()) is not None:
        llm.close()


def _default_threads() -> int:
    """Hyperthreads do not help, and one thread past a container's quota stalls all the others."""
    import loky

    return int(min(max((os.cpu_count() or 1) // 2, 4), loky.cpu_count()))


def second_runtime(llm: Llama, parallel: int | None) -> LlamaRuntime:
    """A context for batches, beside the `Llama`'s own."""
    with holding(llm._ctx):
        size = max(llm.n_ctx(), min(llama_cpp.llama_model_n_ctx_train(llm.model), DEFAULT_CONTEXT))
        if (switch := _long_rope_switch(llm)) and llm.n_ctx() <= switch:
            size = min(size, switch)
        context = shared_context(llm, size, parallel, flash_attn=None)
        runtime = LlamaRuntime(llm, context, owned=context)
    weakref.finalize(runtime, context.close)  # The Llama would keep it for as long as it lives.
    return runtime


def _long_rope_switch(llm: Llama) -> int | None:
    """llama.cpp takes LongRoPE's long scale for every sequence in a context that is larger than this."""
    scaling = llm.metadata["general.architecture"] + ".rope.scaling"
    if llm.metadata.get(f"{scaling}.type") in ("yarn", "linear"):
        return None
    return int(llm.metadata.get(f"{scaling}.original_context_length", 0)) or None


def shared_context(llm: Llama, n_ctx: int, parallel: int | None, flash_attn: bool | None) -> LlamaContext:
    check_counts(parallel=parallel)
    params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
    params.n_ctx = n_ctx
    params.n_seq_max = parallel or (_DEFAULT_PARALLEL_RECURRENT if is_recurrent(llm) else _DEFAULT_PARALLEL)
    most = min(llama_cpp.llama_max_parallel_sequences(), params.n_batch, n_ctx)
    if parallel and parallel > most:
        raise out_of_range("parallel", parallel, f"{most}, the most that llama.cpp allows with this context")
    params.n_seq_max = min(params.n_seq_max, most)
    params.n_batch = params.n_ubatch = min(params.n_batch, params.n_ubatch)
    params.kv_unified = params.no_perf = True
    if flash_attn is None:  # With it, a sequence pays only for its own part of the cache.
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
    with quiet(llm.verbose) as errors:
        try:
            context = LlamaContext(model=llm._model, params=params, verbose=llm.verbose)
        except ValueError:
            raise UsageError(
                [
                    f"llama.cpp cannot make a context of {n_ctx:,} tokens ({' '.join(errors)}): lower ",
                    Option("n_ctx"),
                    ".",
                ]
            ) from None
        if llm._lora_adapter is not None:
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(cast(Any, llm._lora_adapter))
            if llama_cpp.llama_set_adapters_lora(
                context.ctx, adapters, 1, (ctypes.c_float * 1)(llm.lora_scale)
            ):
                raise UsageError(f"llama.cpp cannot apply the adapter {llm.lora_path}.")
    return context
