"""`onepass quantize` and the steps of its recipe."""

from random import Random

import pytest
import torch
from evaluation.labelled import FIND, run_json, write_rows
from quantization.made import REQUEST, gap, randn
from safetensors.torch import load_file

from onepass.checkpoint.config import Config
from onepass.checkpoint.weights import load_network
from onepass.cli import main
from onepass.data import read_rows
from onepass.quantization.config import Quantization
from onepass.quantization.int4 import Int4Grid
from onepass.quantization.nvfp4 import Nvfp4Grid
from onepass.quantization.recipe import awq, gptq
from onepass.quantization.recipe.layer import LayerQuantizer
from onepass.quantization.recipe.statistics import SAMPLE_TOKENS, Magnitudes, Moments
from onepass.quantization.recipe.stream import Stream

CPU = torch.device("cpu")
GRIDS = {"int4": lambda *_: Int4Grid(32), "nvfp4": Nvfp4Grid.spanning}


def tokens(count, seed):
    """Correlated channels, a few of them far larger than the rest."""
    return randn(count, 160, seed=seed) @ (randn(160, 160) * torch.logspace(0, -2, 160)[:, None]) * randn(160).exp()


def nearest(weight, grid):
    return grid.snap(grid.grouped(weight), grid.fit(grid.grouped(weight))).flatten(1)


@pytest.mark.parametrize("scheme", GRIDS)
def test_each_step_lowers_the_error_on_new_tokens(scheme):
    weight, seen, new = randn(48, 160, seed=3), tokens(3000, 1), tokens(500, 2)
    grid = GRIDS[scheme](weight, seen)
    magnitudes, moments = Magnitudes(160, CPU), Moments(160, CPU, grid)
    for some in seen.split(700):
        magnitudes.add(some)
        moments.add(some, some)
    assert len(magnitudes.sample) == SAMPLE_TOKENS

    def error(rounded, grid=grid, scales=1):
        return gap(grid.snap_inputs(new / scales) @ rounded.flatten(1).T, new @ weight.T)

    scales = awq.search(weight, magnitudes, GRIDS[scheme])
    scaled_grid = GRIDS[scheme](weight * scales, seen / scales)
    assert error(nearest(weight * scales, scaled_grid), scaled_grid, scales) < 0.95 * error(nearest(weight, grid))
    factor = gptq.inverse_factor(moments)
    compensated = error(gptq.round_columns(weight, factor, grid)[0])
    assert compensated < 0.9 * error(nearest(weight, grid))
    if scheme == "nvfp4":
        assert error(gptq.round_columns(gptq.refit(weight, moments), factor, grid)[0]) < compensated


def test_the_refit_undoes_an_earlier_error_and_spares_faint_signals():
    weight, exact = randn(48, 160, seed=3), tokens(3000, 1)
    moments = Moments(160, CPU, Nvfp4Grid.spanning(weight, exact))
    moments.add(0.8 * exact, exact)
    fitted = gptq.refit(weight, moments)
    assert gap(0.8 * exact @ fitted.T, exact @ weight.T) < 0.1
    faint = torch.linalg.eigh(exact.T @ exact).eigenvectors[:, :80]
    assert gap(fitted @ faint, weight @ faint) < 0.05


@pytest.mark.parametrize("scheme", GRIDS)
def test_searched_scales_round_no_group_worse_than_those_that_span_it(scheme):
    weight = randn(64, 160, seed=3)
    grid = GRIDS[scheme](weight, weight)
    groups = grid.grouped(weight).flatten(0, 1)
    searched, spanning = (
        (grid.snap(groups, scales) - groups).square().sum(1)
        for scales in (gptq.best_scales(groups, grid), grid.fit(groups))
    )
    assert (searched <= spanning).all()
    assert searched.sum() < spanning.sum()


def test_fitting_meets_the_errors_of_all_earlier_projections(once_folder, requests_file, tmp_path, capsys, monkeypatch):
    drifts, refit = [], gptq.refit

    def record(weight, moments):
        drifts.append(bool(moments.drift.any()))  # INT4 rounds no inputs, so only earlier weights can cause any
        return refit(weight, moments)

    monkeypatch.setattr(gptq, "refit", record)
    run_json(capsys, "quantize", once_folder, "--scheme", "int4", "--data", requests_file, "--out", tmp_path / "out")
    assert drifts == [False] + [True] * 15


def test_blocks_do_not_change_what_gptq_chooses(monkeypatch):
    weight, moments = randn(8, 160, seed=3), Moments(160, CPU, grid := Int4Grid(32))
    moments.add(seen := tokens(2000, 1), seen)
    factor = gptq.inverse_factor(moments)
    blocked = gptq.round_columns(weight, factor, grid)[0]
    monkeypatch.setattr(gptq, "BLOCK", 256)
    torch.testing.assert_close(gptq.round_columns(weight, factor, grid)[0], blocked)


def test_a_norm_with_little_or_no_gain_takes_scales_safely():
    weight = torch.tensor([0.3, -1, -0.99, -2.5]).bfloat16()
    gain = 1 + weight.float()
    scales = awq.fold_into_norm(weight, torch.tensor([3.0, 3.0, 50.0, 0.2]))
    torch.testing.assert_close((1 + weight.float()) * scales, gain)
    assert scales.tolist() == pytest.approx([3, 1, 1, 0.2], rel=0.01)


@torch.inference_mode()
def test_awq_changes_weights_but_not_the_answers_that_serving_gives(once_folder, once_model, requests_file):
    ends, network = (load_network(once_folder, Config.read(once_folder), CPU, torch.float32) for _ in range(2))
    del ends.language_model.layers[:]
    stream = Stream(ends)
    stream.add(list(read_rows(requests_file))[-2:], once_model.planner, answered=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(awq, "search", lambda weight, *_: (randn(weight.shape[1]) / 2).exp())
        for index, layer in enumerate(network.language_model.layers):
            LayerQuantizer(network, f"language_model.layers.{index}", Quantization.published("int4")).balance(stream)
            stream.advance(layer)
    original = once_model.engine.network.checkpoint_tensors()
    changed = {name.split(".")[-2] for name, x in network.checkpoint_tensors().items() if not x.equal(original[name])}
    assert changed >= {"input_layernorm", "post_attention_layernorm", "up_proj", "down_proj", "in_proj_a", "q_proj"}
    streamed = stream.logits()
    for _, plan in stream.plans:
        for branch, served in once_model.submit(plan).result().items():
            assert streamed[branch] == pytest.approx(served, abs=2e-4)


def test_projections_of_one_input_share_their_global_scales(quantized):
    tensors = load_file(quantized("nvfp4")[0] / "model.safetensors")
    for family in (
        ["0.linear_attn.in_proj_qkv", "0.linear_attn.in_proj_z"],
        ["0.mlp.gate_proj", "0.mlp.up_proj"],
        *([f"{layer}.self_attn.{part}_proj" for part in "qkv"] for layer in (1, 3)),
    ):
        for side in ("weight", "input"):
            assert len({tensors[f"language_model.layers.{name}.{side}_global_scale"].item() for name in family}) == 1


def test_the_report_is_that_of_the_package_as_it_loads(once_folder, requests_file, tmp_path, capsys):
    options = "--scheme", "int4", "--round-only", "--data", requests_file, "--out", tmp_path / "out"
    report = run_json(capsys, "quantize", once_folder, *options)
    assert (report["calibration_rows"], report["held_out_rows"]) == (0, 10)
    measured = run_json(capsys, "eval", tmp_path / "out", requests_file, "--against", once_folder)
    assert report["agreement"] == pytest.approx(measured["agreement"], rel=0.02)
    assert run_json(capsys, "verify", tmp_path / "out")["files"]["status"] == "passed"


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_the_recipe_follows_the_sample_model_more_closely_than_rounding(tmp_path, capsys, scheme):
    random = Random(0)
    intents = ["card_arrival", "change_pin", "exchange_rate", "lost_or_stolen_card", "top_up_failed", "request_refund"]
    words = "where is my new card pin change rate lost stolen top up failed refund money please why not".split()  # noqa: SIM905

    def row():
        instructions = "Which intent does this banking customer message express?"
        question = {
            "type": "choice",
            "instructions": instructions,
            "criteria": dict.fromkeys(random.sample(intents, 3)),
        }
        return {"state": " ".join(random.sample(words, 5)), "questions": {"intent": question}}

    options = "sample", "--scheme", scheme, "--data", write_rows(tmp_path / "rows.jsonl", [row() for _ in range(96)])
    fitted = run_json(capsys, "quantize", *options, "--rows", 48, "--out", tmp_path / "fitted")
    run_json(capsys, "quantize", *options, "--rows", 48, "--out", tmp_path / "rounded", "--round-only")
    assert (fitted["calibration_rows"], fitted["held_out_rows"]) == (48, 48)
    new = write_rows(tmp_path / "new.jsonl", [row() for _ in range(96)])
    fit, rounding = (
        run_json(capsys, "eval", tmp_path / name, new, "--against", "sample") for name in ("fitted", "rounded")
    )
    assert fit["agreement"]["kl_mean"] < rounding["agreement"]["kl_mean"]


def test_fp8_needs_no_data(base_folder, tmp_path, capsys):
    assert main(["quantize", str(base_folder), "--scheme", "fp8", "--out", str(tmp_path / "out")]) == 0
    assert f"Wrote {tmp_path / 'out'} in fp8" in capsys.readouterr().out


@pytest.mark.parametrize("step", ["quantization.recipe.stream.Stream.advance", "checkpoint.writing.identity"])
def test_an_interrupted_run_leaves_nothing(base_folder, tmp_path, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"onepass.{step}", interrupt)
    assert main(["quantize", str(base_folder), "--scheme", "fp8", "--out", str(tmp_path / "out")]) == 130
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        (["nvfp4", "--round-only"], None, "Give some with --data"),
        (["int4"], None, "Or add --round-only"),
        (["int4"], [REQUEST] * 4, "has 4 rows"),
        (["fp8", "--group-size", "64"], None, "--group-size is for int4"),
        (["fp8", "--rows", "0"], None, "--rows must be at least 1"),
        (["int4", "--round-only", "--group-size", "64"], None, "down_proj has 96 inputs"),
        (["fp8"], [REQUEST, {"state": "", "questions": {"cat": FIND}}], "line 2: question 'cat'"),
        (["fp8"], [REQUEST, REQUEST | {"images": ["rows.jsonl"]}], "line 2: "),
    ],
)
def test_mistakes_are_named(base_folder, tmp_path, capsys, options, rows, message):
    data = ["--data", str(write_rows(tmp_path / "rows.jsonl", rows))] if rows else []
    assert main(["quantize", str(base_folder), "--scheme", *options, *data, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_package_is_not_quantized_again(quantized, tmp_path, capsys):
    assert main(["quantize", str(quantized("fp8")[0]), "--scheme", "fp8", "--out", str(tmp_path / "out")]) == 2
    assert "already quantized" in capsys.readouterr().err
