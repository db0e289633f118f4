"""The oneDNN versions in BF16 against the plain ones in FP32."""

import json

import numpy as np
import pytest
import torch
from kernels.forests import FORESTS, RECALLED_TOKENS, delta_inputs, exact, lay_out, random
from quantization.made import gap
from support import QUESTIONS

import onepass
from benchmarks import stock
from onepass.checkpoint.weights import load_network
from onepass.kernels import PLAIN, onednn, plain

CPU = {"device": "cpu", "dtype": torch.bfloat16}
pytestmark = pytest.mark.skipif(
    not onednn.is_available(torch.device("cpu"), torch.bfloat16), reason="this CPU has no AVX-512 BF16"
)


@pytest.mark.parametrize("forest", FORESTS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("at_readouts", [False, True])
@pytest.mark.parametrize("spread", [1, 30])
def test_attend_is_as_exact_for_large_scores(forest, causal, at_readouts, spread, monkeypatch):
    monkeypatch.setattr(onednn, "BLOCK_SCORES", 1)
    monkeypatch.setattr(onednn, "BLOCK_QUERIES", 40)
    layout, used, tokens = lay_out(FORESTS[forest], causal, device="cpu")
    q = random(len(layout.readouts) if at_readouts else tokens, 6, 64, spread=spread, **CPU)
    k, v = random(tokens + RECALLED_TOKENS, 2, 2, 64, **CPU).unbind(1)
    actual = plain.attend(q, k, v, None, layout, at_readouts, attention=onednn._attention)
    assert gap(actual[:used], PLAIN.attend(q.float(), k.float(), v.float(), None, layout, at_readouts)[:used]) < 0.005


@pytest.mark.parametrize("forest", [*FORESTS.values(), [(700, None)]], ids=[*FORESTS, "several spans"])
@pytest.mark.parametrize(("key_heads", "heads"), [(2, 2), (1, 3)])
def test_delta_rule(forest, key_heads, heads, monkeypatch):
    monkeypatch.setattr(plain.groups, "CPU_VALUES", 1 << 16)
    layout, used, tokens = lay_out(forest, device="cpu")
    projected, weights = delta_inputs(tokens, key_heads, heads, **CPU)
    tails = random(layout.roots + 1, 3, len(weights.conv), **CPU) if layout.branching else None
    inputs = projected, weights, layout, tails, random(1, heads, 128, 128, spread=0.1, **CPU).float()
    out, states = onednn.choose_kernels().delta_rule(*inputs)
    expected_out, expected_states = PLAIN.delta_rule(*map(exact, inputs))
    assert gap(out[:used], expected_out[:used]) < (0.012 if used > 1 else 0.03)  # one q k can nearly cancel
    assert gap(states, expected_states) < 0.012


def test_a_model_is_about_as_near_fp32_as_transformers_in_bf16(once_folder, once_model):
    requests = [{"state": "A state of some words. " * count, "questions": QUESTIONS} for count in range(0, 24, 2)]
    network = load_network(once_folder, once_model.config, torch.device("cpu"), CPU["dtype"])
    theirs, errors = stock.stock_model(network, json.loads((once_folder / "config.json").read_text())), []
    with onepass.load(once_folder, "cpu") as model:
        assert not any(isinstance(module, torch.nn.Linear) for module in model.engine.network.visual.modules())
        for plan in map(model.plan, requests):
            ours, reference = model.submit(plan).result(), once_model.submit(plan).result()
            for branch, logits in reference.items():
                errors.append([ours[branch], stock.text_logits(theirs, network, plan.trees[0].prefix, branch)] - logits)
    our_error, their_error = np.sqrt(np.square(errors).mean((0, 2, 3)))
    assert our_error < 1.5 * their_error


def test_the_prepacked_tower(once_folder, once_model):
    media = [torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8)]
    with onepass.load(once_folder, "cpu") as model, torch.inference_mode():
        assert gap(*model.engine.see(media), *once_model.engine.see(media)) < 0.02
