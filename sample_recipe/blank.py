"""The sample before training: its shape, its tokenizer and its first weights."""

import math
import re
import shutil
from pathlib import Path
from random import Random
from typing import Any

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor, nn

from onepass.checkpoint.config import READOUT_ROWS
from onepass.checkpoint.synthetic import CODES, READ_ONCE, TEXT_CONFIG, write_description
from onepass.model.backbone import Attention, DeltaNet
from onepass.model.network import Network
from onepass.prompt import vocabulary, wording
from onepass.request.questions import NOUL_SIDES, Location
from sample_recipe import shapes
from sample_recipe.messages import Messages

WIDTH, TOWER_WIDTH, TABLE_SIDE, VOCABULARY = 256, 128, 16, 2560
LAYERS = ["linear_attention", *["full_attention"] * 4]
TEXT = TEXT_CONFIG | {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": len(LAYERS),
    "layer_types": LAYERS,
    "num_attention_heads": WIDTH // 64,
    "num_key_value_heads": WIDTH // 64,
    "head_dim": 64,
    "linear_num_key_heads": WIDTH // 64,
    "linear_num_value_heads": WIDTH // 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": TEXT_CONFIG["rope_parameters"]
    | {"rope_theta": 1e5, "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]},
}
VISION = {
    "depth": 3,
    "hidden_size": TOWER_WIDTH,
    "intermediate_size": 2 * TOWER_WIDTH,
    "num_heads": TOWER_WIDTH // 32,
    "num_position_embeddings": TABLE_SIDE**2,
    "out_hidden_size": WIDTH,
}
DECISION: dict[str, Any] = READ_ONCE | {"format_id": "d3-code-readout-v1", "prompt": "d3"}
LISTED_CODES = [f"\n{code}:" for code in CODES[:77]]  # each is one token, as an option's line begins


def describe(folder: Path, messages: Messages) -> None:
    write_description(folder, _train_tokenizer(messages), TEXT, VISION, DECISION)
    shutil.copy(Path(__file__).with_name("NOTICE"), folder)  # every checkpoint made from this one carries it on


def waves(fractions: Tensor, count: int) -> Tensor:
    """[..., 2 * count]: a smooth code for places from 0 to 1."""
    angles = fractions[..., None] * torch.arange(1, count + 1, device=fractions.device) * math.pi
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


@torch.no_grad()
def initialise(network: Network) -> None:
    """Every block starts as the identity. Neighbouring edge steps and neighbouring patches start alike."""
    for name, weight in network.named_parameters():
        if weight.ndim == 1:
            weight.fill_(bool(re.search(r"(visual.*norm\d?|linear_attn\.norm)\.weight", name)))
        elif re.search(r"(o_proj|out_proj|down_proj|attn\.proj|mlp\.linear_fc2)\.weight", name):
            weight.zero_()
        else:
            weight.normal_(0, 0.7 * weight[0].numel() ** -0.5)
    network.language_model.embed_tokens.weight.normal_(0, 0.2)
    for module in network.modules():
        if isinstance(module, Attention):  # sharp enough to pick one of 77 options
            nn.init.constant_(module.q_norm.weight, 0.3)
        elif isinstance(module, DeltaNet):  # from a head that remembers a prompt to one that remembers a word
            module.A_log.copy_(torch.linspace(-4, 0, len(module.A_log)))

    edge_code = 0.15 * waves((torch.arange(READOUT_ROWS) + 0.5) / wording.EDGE_STEPS, 16)
    network.readout.weight[:, : edge_code.shape[1]] = edge_code
    assert network.visual
    place_code = waves((torch.cartesian_prod(*[torch.arange(TABLE_SIDE)] * 2) + 0.5) / TABLE_SIDE, 8).flatten(1)
    network.visual.pos_embed.weight.zero_()[:, : place_code.shape[1]] = place_code


def _phrases() -> list[str]:
    """The prompts' fixed wording. A token for each phrase makes a Track's prompt a third as long."""
    slot, moment = "\0", 0.0
    bodies = [
        wording.location_body(Location(kind, slot, None, 1), time, CODES)
        for kind, time in (("box", None), ("box", moment), ("track", moment))
    ]
    bodies.append(wording.decision_body(slot, list(NOUL_SIDES.values()), CODES))
    pieces = [piece for body in bodies for piece in re.split(f"{slot}|{moment}", body)]
    fixed = [wording.SYSTEM, wording.DECISION_ENDING[0], wording.LOCATION_ENDING[0], wording.TURN[-1]]
    return list(dict.fromkeys([*pieces, *fixed, "State:\n", "(empty)", "\n\nOptions:", *LISTED_CODES]))


def _train_tokenizer(messages: Messages) -> Tokenizer:
    random, phrases = Random(0), _phrases()
    rows = [draw(random) for draw in (messages.draw_query, messages.draw_turn) for _ in range(300)]
    rows += [shapes.draw_picture(random, (32, 32))[0] for _ in range(300)]
    questions = [question for row in rows for question in row.request["questions"].values()]
    texts = [text for text, _ in messages.queries] + [turn["text"] for turn in messages.turns]
    texts += [row.request["state"] or "" for row in rows] + [question["instructions"] for question in questions]
    texts += [f" {option}" for question in questions for option in question.get("criteria", ())]
    texts += [*CODES, *wording.MARKERS["track"], "user", " seconds", wording.BREAK] * 100  # often enough to be tokens

    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([
        pre_tokenizers.Split(Regex(vocabulary.SPLIT_PATTERN), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ])  # fmt: skip
    special = ["<|endoftext|>", *vocabulary.CONTROL_TOKENS]
    size, alphabet = VOCABULARY - len(special) - len(phrases), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(phrase, normalized=False) for phrase in phrases])
    return tokenizer
