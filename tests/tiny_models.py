"""Tiny models with random weights for each runtime, and the logits of a fresh run in its library."""

from functools import cache

import numpy as np
import pytest

import tiny_gguf

SWITCH = 768  # Where the LongRoPE models change scale.
SIZE = 260
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
_LFM2 = {"tie_word_embeddings": False, "layer_types": ["conv", "full_attention"]}
_LONG_ROPE = {
    "original_max_position_embeddings": SWITCH,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 16.0, 64.0]},
}
_SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def transformers_model(kind="llama", seed=0, **settings):
    """By default a Llama that fits SmolLM2's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = {"vocab_size": 49_152, "max_position_embeddings": 512, "initializer_range": 0.4}
    usual |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SMALL | usual | settings)).eval()


def mlx_model(kind="llama", seed=0, **settings):
    module, mx = pytest.importorskip(f"mlx_lm.models.{kind}"), pytest.importorskip("mlx.core")
    from mlx.utils import tree_map

    usual = {"model_type": kind, "vocab_size": SIZE, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    model = module.Model(module.ModelArgs.from_dict(_SMALL | usual | settings))
    mx.random.seed(seed)
    model.update(tree_map(lambda x: mx.random.normal(x.shape) * 0.4 if x.ndim > 1 else x, model.parameters()))
    return model.eval()


@cache
def byte_tokenizer(template=tiny_gguf.CHATML):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    markers = ["<pad>", "<s>", "<|im_end|>", "<|im_start|>"]
    tokens = [*markers, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template)


class Tiny:
    """`sources` are `load`'s arguments. `logits(ids)` has a row for each id."""

    def __init__(self, kind, folder, template):
        architecture, settings = self.KINDS[kind]
        self.kind, self.sources = kind, self.make(architecture, settings, folder, template)

    def logits(self, ids):
        if self.kind != "longrope" or len(ids) <= SWITCH:
            return self.run(ids)
        return np.concatenate([self.run(ids[:SWITCH]), self.run(ids)[SWITCH:]])


class LlamaCpp(Tiny):
    TOLERANCE = 0.05  # Its cache has 16 bits.
    KINDS = (
        {"dense": ("llama", {}), "window": ("gemma3", {"window": 16})}
        | {"hybrid": ("qwen35", {}), "longrope": ("phi3", {"switch": SWITCH})}
        | {kind: (kind, {}) for kind in ("lfm2", "mamba", "gpt2")}
    )

    def make(self, architecture, settings, folder, template):
        return [tiny_gguf.write(folder / "tiny.gguf", architecture, template, **settings)]

    def llama(self, n_ctx, **options):
        from llama_cpp import Llama

        threads = {"n_threads": 1, "n_threads_batch": 1}
        return Llama(str(self.sources[0]), n_ctx=n_ctx, verbose=False, **threads, **options)

    def run(self, ids):
        llm = self.llama(max(len(ids), 512), logits_all=True)
        llm.eval(ids)
        return llm.scores[: len(ids)]


class Transformers(Tiny):
    TOLERANCE = 0.003
    KINDS = {  # noqa: RUF012
        "dense": ("llama", {}),
        "window": ("gemma2", {"sliding_window": 4, "head_dim": 8}),
        "hybrid": ("lfm2", _LFM2),
        "longrope": ("phi3", _LONG_ROPE),
        "qwen3": ("qwen3", {"head_dim": 8}),
        "gpt2": ("gpt2", {}),
        "eager": ("phi", {"attn_implementation": "eager"}),
        "bloom": ("bloom", {}),  # Positions come from the mask's length.
        "mistral": ("mistral", {"sliding_window": 4}),
        "mamba": ("mamba", {"state_size": 4}),
        "bamba": ("bamba", {"attn_layer_indices": [1], **_MAMBA}),
        "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    }

    def make(self, architecture, settings, folder, template):
        model = transformers_model(architecture, vocab_size=SIZE, max_position_embeddings=4096, **settings)
        return [model, byte_tokenizer(template)]

    def run(self, ids):
        import torch

        with torch.no_grad():
            return self.sources[0](torch.tensor([ids]), use_cache=False).logits[0].numpy()


class Mlx(Tiny):
    TOLERANCE = 0.003
    _CONVOLUTION = {"conv_bias": False, "conv_L_cache": 3, "block_dim": 16, "block_ff_dim": 32}  # noqa: RUF012
    KINDS = {  # noqa: RUF012
        "dense": ("llama", {}),
        "window": ("gemma3_text", {"sliding_window": 16, "sliding_window_pattern": 2, "head_dim": 8}),
        "hybrid": (
            "lfm2",
            _LFM2
            | _CONVOLUTION
            | {"norm_eps": 1e-5, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.0}
            | {"block_auto_adjust_ff_dim": False, "rope_theta": 1e4},
        ),
        "longrope": ("phi3", _LONG_ROPE),
    }

    def make(self, architecture, settings, folder, template):
        return [
            mlx_model(architecture, **settings | {"max_position_embeddings": 4096}),
            byte_tokenizer(template),
        ]

    def run(self, ids):
        import mlx.core as mx

        return np.array(self.sources[0](mx.array([ids]))[0])
