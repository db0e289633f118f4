"""The backbone and the tower against transformers, on generated checkpoints."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import QUESTIONS

import onepass
from benchmarks import stock
from onepass.checkpoint.synthetic import write_random_checkpoint
from onepass.kernels import PLAIN


def stock_from_files(model, folder):
    """Its weights are read from the files here, so that our own loading is checked too."""
    config = json.loads((folder / "config.json").read_text())
    control = model.planner.vocabulary.control
    config |= {"image_token_id": control["<|image_pad|>"], "video_token_id": control["<|video_pad|>"]}
    reference = stock.stock_model(model.engine.network, config)
    weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    reference.load_state_dict(weights, assign=True)
    return reference.requires_grad_(False)


def patch_rows(frames):
    """The tower's input as the checkpoints' processor lays it out, one patch at a time."""
    frames = (frames.expand(max(2, len(frames)), -1, -1, -1).float() - 127.5) / 127.5
    rows = [
        pair[:, top + down : top + down + 16, left + across : left + across + 16].permute(3, 0, 1, 2).flatten()
        for pair in frames.split(2)
        for top in range(0, frames.shape[1], 32)
        for left in range(0, frames.shape[2], 32)
        for down in (0, 16)
        for across in (0, 16)
    ]
    return torch.stack(rows), torch.tensor([[len(frames) // 2, frames.shape[1] // 16, frames.shape[2] // 16]])


@pytest.mark.parametrize("mode", ["causal", "noncausal_full_attention", "prefix_bidir"])
@pytest.mark.parametrize("state", ["Short.", "A state that spans several scans. " * 40], ids=["short", "long"])
def test_backbone(tmp_path, mode, state):
    folder = write_random_checkpoint(tmp_path, seed=1, attention_mode=mode)
    with onepass.load(folder, "cpu", "float32") as model:
        plan = model.plan({"state": state, "questions": QUESTIONS})
        logits, reference = model.submit(plan).result(), stock_from_files(model, folder)
        network = model.engine.network
    [tree] = plan.trees
    assert len(tree.branches) == 3
    for branch in tree.branches:
        expected = stock.text_logits(reference, network, tree.prefix, branch)
        np.testing.assert_allclose(logits[branch], expected, atol=5e-5)


def test_tower(base_model, base_folder):
    torch.manual_seed(0)
    media = [torch.randint(256, shape, dtype=torch.uint8) for shape in [(1, 96, 160, 3), (4, 64, 32, 3)]]
    reference = stock_from_files(base_model, base_folder).visual
    for frames, embeddings in zip(media, base_model.engine.network.visual(media, PLAIN), strict=True):
        torch.testing.assert_close(embeddings, reference(*patch_rows(frames)).pooler_output, atol=5e-5, rtol=0)


def test_prompt_with_an_image(base_model, base_folder):
    """Here transformers works out the M-RoPE positions and places the embeddings itself."""
    picture = np.random.default_rng(0).integers(256, size=(192, 352, 3), dtype=np.uint8)  # needs no resizing
    plan = base_model.plan({"state": "See it.", "questions": {"q": QUESTIONS["team"]}, "images": [picture]})
    [(branch, logits)] = base_model.submit(plan).result().items()
    reference, ids = stock_from_files(base_model, base_folder), stock.prompt_ids(None, branch)[None]
    pixels, grid = patch_rows(torch.from_numpy(picture)[None])
    positions, _ = reference.get_rope_index(ids, (ids == reference.config.image_token_id).int(), image_grid_thw=grid)
    hidden = stock.hidden_states(reference, ids, pixel_values=pixels, image_grid_thw=grid, position_ids=positions)
    np.testing.assert_allclose(logits, base_model.engine.network.readout(hidden[:, -1]), atol=5e-5)
