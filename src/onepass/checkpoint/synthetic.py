"""Checkpoints with random weights, for tests and benchmarks. Their answers mean nothing."""

import json
from itertools import product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from onepass.checkpoint import files
from onepass.checkpoint.config import READOUT_ROWS, Config
from onepass.model.network import Network
from onepass.prompt.vocabulary import CONTROL_TOKENS, IMAGE_PAD, VIDEO_PAD, VISION_END, VISION_START

CODES = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))][:READOUT_ROWS]
MEDIA_TOKENS = {"image": IMAGE_PAD, "video": VIDEO_PAD, "vision_start": VISION_START, "vision_end": VISION_END}
TEXT_CONFIG: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
VISION_CONFIG = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_heads": 2,
    "num_position_embeddings": 2304,
    "out_hidden_size": 64,
}
READ_ONCE: dict[str, Any] = {
    "attention_mode": "prefix_bidir",
    "systemone": {"question_types": ["box", "track"], "image_placements": ["state", "instructions", "criteria"]},
}


def write_random_checkpoint(folder: Path, seed: int = 0, **decision: Any) -> Path:
    """A tiny checkpoint in the published layout. `decision` sets fields of decision_config.json."""
    write_description(folder, _byte_tokenizer(), TEXT_CONFIG, VISION_CONFIG, decision)
    write_weights(folder, random_network(Config.read(folder), torch.device("cpu"), torch.bfloat16, seed, spread=0.1))
    return folder


def write_weights(folder: Path, network: Network) -> None:
    tensors = network.checkpoint_tensors()
    save_file({name: part.contiguous().clone() for name, part in tensors.items()}, folder / files.WEIGHTS)
    save_file(network.readout.state_dict(), folder / files.READOUT)


def write_description(
    folder: Path, tokenizer: Tokenizer, text: dict[str, Any], vision: dict[str, Any], decision: dict[str, Any]
) -> None:
    """All of a checkpoint but its weights. The tokenizer must have a token for each of `CODES`."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / files.TOKENIZER), pretty=False)
    model: dict[str, Any] = {
        "architectures": ["Qwen3_5Model"],
        "model_type": "qwen3_5",
        "text_config": text,
        "vision_config": vision,
    }
    model |= {f"{name}_token_id": tokenizer.token_to_id(token) for name, token in MEDIA_TOKENS.items()}
    token_ids = [tokenizer.token_to_id(code) for code in CODES]
    descriptions = {
        files.CONFIG: model,
        files.DECISION_CONFIG: {"format_version": 1, "codes": CODES, "token_ids": token_ids, **decision},
        files.TOKENIZER_CONFIG: {"tokenizer_class": "Qwen2Tokenizer"},
    }
    for name, content in descriptions.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def random_network(
    config: Config, device: torch.device, dtype: torch.dtype, seed: int = 0, spread: float = 0.02
) -> Network:
    network = Network.allocate(config, device, dtype)
    generator = torch.Generator(device).manual_seed(seed)
    for name, tensor in network.checkpoint_tensors().items():
        scales_by_weight = "norm" in name and ("linear_attn" in name or "visual" in name) and name.endswith("weight")
        tensor.normal_(1.0 if scales_by_weight else 0.0, spread, generator=generator)
        if name.endswith("A_log"):  # from heads that remember a thousand tokens to heads that remember one
            tensor.uniform_(-7.0, 1.0, generator=generator)
    network.readout.weight.normal_(0.0, config.text.hidden_size**-0.5, generator=generator)
    return network


def _byte_tokenizer() -> Tokenizer:
    """One token per byte, and one per two-letter code."""
    merged = [code for code in CODES if len(code) == 2]
    entries = sorted(pre_tokenizers.ByteLevel.alphabet()) + merged
    tokenizer = Tokenizer(
        models.BPE({entry: i for i, entry in enumerate(entries)}, [(a, b) for a, b in map(list, merged)])
    )
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    return tokenizer
