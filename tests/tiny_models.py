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
_MLX_MAMBA = {
    "state_size": 4,
    "conv_kernel": 4,
    "time_step_rank": 2,
    "use_bias": False,
    "use_conv_bias": True,
}
_JAMBA = {
    "attn_layer_offset": 1,
    "attn_layer_period": 2,
    "expert_layer_offset": 1,
    "expert_layer_period": 2,
} | {"mamba_d_conv": 4, "mamba_d_state": 4, "mamba_expand": 2, "num_experts": 1, "num_experts_per_tok": 1}
_BAILING = (
    {"moe_intermediate_size": 16, "num_experts": 2, "num_shared_experts": 1, "num_experts_per_tok": 1}
    | {"norm_topk_prob": True, "first_k_dense_replace": 2, "layer_group_size": 2, "group_norm_size": 1}
    | {"rope_theta": 1e4}
)
_LONGCAT = (
    {"num_layers": 1, "ffn_hidden_size": 16, "expert_ffn_hidden_size": 16, "attention_bias": False}
    | {"moe_topk": 2, "n_routed_experts": 1, "zero_expert_num": 1, "zero_expert_type": "identity"}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    | {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "routed_scaling_factor": 1.0, "rope_theta": 1e4}
    | {"emb_split_num": 2, "emb_neighbor_num": 3, "ngram_vocab_size_ratio": 2}
)
_BIGCODE = {
    "n_embd": 16,
    "n_layer": 2,
    "n_inner": 32,
    "n_head": 2,
    "n_positions": 4096,
    "layer_norm_epsilon": 1e-5,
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
    module = pytest.importorskip(f"mlx_lm.models.{kind}")
    usual = {"model_type": kind, "vocab_size": SIZE, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    return _randomize(module.Model(module.ModelArgs.from_dict(_SMALL | usual | settings)), seed)


def _randomize(model, seed=0):
    import mlx.core as mx
    from mlx.utils import tree_map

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
    """`sources` and `options` are `load`'s arguments. `logits(ids)` has a row for each id."""

    def __init__(self, kind, folder, template):
        architecture, settings = self.KINDS[kind]
        self.kind, self.options = kind, {}
        self.sources = self.make(architecture, settings, folder, template)

    def logits(self, ids):
        if self.kind != "longrope" or len(ids) <= SWITCH:
            return self.run(ids)
        return np.concatenate([self.run(ids[:SWITCH]), self.run(ids)[SWITCH:]])


class LlamaCpp(Tiny):
    TOLERANCE = 0.05  # Its cache has 16 bits.
    KINDS = (
        {"dense": ("llama", {}), "window": ("gemma3", {"window": 16})}
        | {"hybrid": ("qwen35", {}), "longrope": ("phi3", {"switch": SWITCH})}
        | {"lora": ("llama", {}), "ring": ("gemma3", {"window": 16}), "hybridring": ("lfm2", {"window": 16})}
        | {kind: (kind, {}) for kind in ("lfm2", "mamba", "gpt2")}
    )

    def make(self, architecture, settings, folder, template):
        self.options, self.references = {"n_threads": 1, "n_threads_batch": 1}, {}
        if self.kind == "lora":
            self.options["lora_path"] = str(tiny_gguf.write_lora(folder / "lora.gguf"))
        if self.kind.endswith("ring"):  # Its windows have fewer cells than the context.
            self.options["swa_full"] = False
        return [tiny_gguf.write(folder / "tiny.gguf", architecture, template, **settings)]

    def llama(self, n_ctx, **options):
        from llama_cpp import Llama

        return Llama(str(self.sources[0]), n_ctx=n_ctx, verbose=False, **self.options, **options)

    def run(self, ids):
        n_ctx = SWITCH if len(ids) <= SWITCH else 4096  # It chooses LongRoPE's scale.
        if n_ctx not in self.references:
            self.references[n_ctx] = self.llama(n_ctx, logits_all=True)
        llm = self.references[n_ctx]
        llm.reset()
        llm._ctx.kv_cache_clear()
        llm.eval(ids)
        return llm.scores[: len(ids)].copy()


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
        "lora": ("llama", {}),
        # These take padding into their state.
        "mamba": ("mamba", _MLX_MAMBA),
        "jamba": ("jamba", _JAMBA),
        "bailing": ("bailing_moe_linear", _BAILING),
        "longcat": ("longcat_flash_ngram", _LONGCAT),
        "bigcode": ("gpt_bigcode", _BIGCODE),  # It takes no batch of caches.
    }

    def make(self, architecture, settings, folder, template):
        model = mlx_model(architecture, **settings | {"max_position_embeddings": 4096})
        if self.kind == "lora":
            from mlx_lm.tuner.utils import linear_to_lora_layers

            linear_to_lora_layers(model, 2, {"rank": 4, "scale": 1.0, "dropout": 0.5})
            _randomize(model)
        return [model, byte_tokenizer(template)]

    def run(self, ids):
        import mlx.core as mx

        return np.array(self.sources[0](mx.array([ids]))[0])
