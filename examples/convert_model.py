"""Convert a small Llama, SmolLM3, SmolVLM or dense Granite model to GGUF, once, with `gguf` and numpy alone.

    python examples/convert_model.py [REPO_OR_FOLDER] [--quantization Q4_0]

It prints the file's path, or for SmolVLM a folder with the model and its projector. The demo, the tests and
the benchmarks get their model this way. For other architectures and quantizations, download a GGUF or use
llama.cpp's own converter.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from huggingface_hub import snapshot_download
from rich.console import Console
from rich.progress import track

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_REPO = "ibm-granite/granite-4.0-350m"
VISION_REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"
# llama.cpp's name for each `model_type`. A Granite with no Mamba layer and no experts is a plain one.
ARCHITECTURES = {"llama": "llama", "smollm3": "smollm3", "granitemoehybrid": "granite"}
QUANTIZATIONS = ("Q8_0", "Q4_0", "F32")
VISION_TENSORS = ("model.vision_model.", "model.connector.")
ELSEWHERE = "Download a GGUF of this model, or convert it with llama.cpp's convert_hf_to_gguf.py."
LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def cached_gguf(repo: str = DEFAULT_REPO, quantization: str = "Q8_0") -> Path:
    """The GGUF of a hub model, downloaded and converted if it is not yet in the user's cache folder."""
    target = cache_folder() / f"{repo.replace('/', '--')}-{quantization}.gguf"
    return target if target.exists() else convert(download(repo), target, quantization)


def cached_vision_model(repo: str = VISION_REPO, quantization: str = "Q8_0", edge: int = 512) -> Path:
    """The same for a SmolVLM: a folder with the model and its projector.

    Images are scaled to `edge` pixels. The model's own 2,048 reads smaller print, and is far slower.
    """
    target = cache_folder() / f"{repo.replace('/', '--')}-{quantization}-{edge}"
    if not (target / "mmproj.gguf").exists():
        convert(download(repo), target / "model.gguf", quantization)
        convert_projector(download(repo), target / "mmproj.gguf", edge)
    return target


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bytegate"


def download(repo: str) -> Path:
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))


def convert(folder: Path, target: Path, quantization: str = "Q8_0") -> Path:
    """Writes the model in `folder` to `target`, which appears only when it is whole."""
    if quantization not in QUANTIZATIONS:
        raise ValueError(f"Unknown quantization {quantization!r}: choose from {', '.join(QUANTIZATIONS)}.")
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") == "idefics3":  # SmolVLM is a Llama beside a vision encoder.
        config = config["text_config"]
    if (model_type := config.get("model_type")) not in ARCHITECTURES:
        raise ValueError(f"config.json has model_type {model_type!r}, which is no Llama. {ELSEWHERE}")
    writer = gguf.GGUFWriter(None, ARCHITECTURES[model_type])
    writer.add_name(target.stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quantization == "F32" else f"MOSTLY_{quantization}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_architecture(writer, config)
    add_tokenizer(writer, folder, config["vocab_size"])
    add_weights(writer, folder, config, quantization)
    return write(writer, target)


def convert_projector(folder: Path, target: Path, edge: int) -> Path:
    """Writes a SmolVLM's vision encoder, with its matrices as Q8_0."""
    config = json.loads((folder / "config.json").read_bytes())
    images = json.loads((folder / "preprocessor_config.json").read_bytes())
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(images["image_mean"])
    writer.add_vision_image_std(images["image_std"])
    writer.add_vision_preproc_image_size(edge)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for source, tensor in read_tensors(folder).items():
        if source.startswith(VISION_TENSORS):
            name, weights = names.get_name(source, try_suffixes=(".weight", ".bias")), read_floats(tensor)
            kind = gguf.GGMLQuantizationType["F32" if "_embd" in name else storage("", weights.shape, "Q8_0")]
            writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    return write(writer, target)


def write(writer: gguf.GGUFWriter, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch) / target.name
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return draft.replace(target)


def add_architecture(writer: gguf.GGUFWriter, config: dict) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for setting, value, supported in [
        ("Mamba layers", "mamba" in config.get("layer_types", ()), False),
        ("num_local_experts", config.get("num_local_experts", 0), 0),
        ("hidden_act", config.get("hidden_act", "silu"), "silu"),
        ("rope_type", rope.get("rope_type") or rope.get("type") or "default", "default"),
    ]:
        if value != supported:
            raise ValueError(f"config.json has {setting} {value!r}, and not {supported!r}. {ELSEWHERE}")
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if writer.arch == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split_name(tokenizer))

    tokens = {i: (f"[PAD{i}]", gguf.TokenType.UNUSED) for i in range(size)}
    for text, i in tokenizer["model"]["vocab"].items():
        tokens[i] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    if len(tokens) > size:
        raise ValueError(f"tokenizer.json has the id {max(tokens)}, but the model has only {size} tokens.")
    writer.add_token_list([text for text, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])
    # Merges, special ids and the chat template.
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=size).add_to_gguf(writer, quiet=True)


def split_name(tokenizer: dict) -> str:
    """llama.cpp's name for the way text is split before merging. A wrong one gives wrong ids silently."""
    split = tokenizer["pre_tokenizer"] or {}
    match tokenizer["normalizer"], split.get("pretokenizers", [split]):
        case None, [{"use_regex": True, "add_prefix_space": False}]:
            return "gpt-2"
        case None, [{"individual_digits": True}, {"use_regex": True, "add_prefix_space": False}]:
            return "smollm"
        case None, [{"pattern": {"Regex": pattern}}, {"use_regex": False}] if pattern == LLAMA_3_SPLIT:
            starts_with_bos = "SpecialToken" in json.dumps(tokenizer["post_processor"])
            return "llama-bpe" if starts_with_bos else "dbrx"  # They split alike.
    raise ValueError(f"tokenizer.json splits text unlike GPT-2, SmolLM and Llama 3: {split}. {ELSEWHERE}")


def read_tensors(folder: Path) -> dict[str, gguf.utility.LocalTensor]:
    tensors = {}
    for shard in sorted(folder.glob("model*.safetensors")):
        with SafetensorsLocal(shard) as found:
            tensors.update(found)
    if not tensors:
        raise ValueError(f"{folder} holds no model*.safetensors. {ELSEWHERE}")
    return tensors


def add_weights(writer: gguf.GGUFWriter, folder: Path, config: dict, quantization: str) -> None:
    tensors = {
        name.replace("model.text_model.", "model."): tensor
        for name, tensor in read_tensors(folder).items()
        if not name.startswith(VISION_TENSORS)
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"attn_q": config["num_attention_heads"]}
    heads["attn_k"] = config.get("num_key_value_heads", heads["attn_q"])

    title = f"Converting to {quantization}"
    for stored, tensor in track(tensors.items(), title, console=Console(stderr=True)):
        for source, weights in as_in_llama(stored, read_floats(tensor)):
            name = names.get_name(source, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise ValueError(f"The tensor {source!r} has no place in a Llama. {ELSEWHERE}")
            role = name.split(".")[-2]
            if role in heads:
                # transformers rotates the two halves of a head together; llama.cpp, neighbouring rows.
                halves = weights.reshape(heads[role], 2, -1, *weights.shape[1:])
                weights = halves.swapaxes(1, 2).reshape(weights.shape)
            kind = gguf.GGMLQuantizationType[storage(role, weights.shape, quantization)]
            writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)


def as_in_llama(name: str, weights: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Granite has its own names for the MLP's tensors, and keeps two of them in one."""
    if "shared_mlp.input_linear" not in name:
        return [(name.replace("shared_mlp.output_linear", "mlp.down_proj"), weights)]
    parts = zip(("mlp.gate_proj", "mlp.up_proj"), np.split(weights, 2), strict=True)
    return [(name.replace("shared_mlp.input_linear", part), half) for part, half in parts]


def read_floats(tensor: gguf.utility.LocalTensor) -> np.ndarray:
    stored = gguf.GGMLQuantizationType[tensor.dtype]  # F32, F16 and BF16 have the same names in both formats.
    return gguf.dequantize(tensor.mmap_bytes(), stored).reshape(tensor.shape)


def storage(role: str, shape: tuple[int, ...], quantization: str) -> str:
    if len(shape) == 1 or shape[-1] % 32:  # Quantized rows come in blocks of 32.
        return "F32"
    if quantization == "Q4_0" and role in ("token_embd", "output"):  # Too sensitive for four bits.
        return "Q8_0"
    return quantization


def main() -> None:
    parser = argparse.ArgumentParser(description="Convert a Llama, SmolLM3, SmolVLM or Granite to GGUF.")
    parser.add_argument("model", nargs="?", default=DEFAULT_REPO, help="a hub id, or a folder")
    parser.add_argument("--quantization", choices=QUANTIZATIONS, default="Q8_0")
    parser.add_argument(
        "--edge", type=int, default=512, help="for SmolVLM: pixels along an image's longer side"
    )
    args = parser.parse_args()
    folder = Path(args.model)
    try:
        if folder.is_dir():
            print(convert(folder, folder / f"model-{args.quantization}.gguf", args.quantization))
        elif "SmolVLM" in args.model:
            print(cached_vision_model(args.model, args.quantization, args.edge))
        else:
            print(cached_gguf(args.model, args.quantization))
    except (OSError, ValueError) as error:
        parser.exit(1, f"Cannot convert {args.model}: {error}\n")


if __name__ == "__main__":
    main()
