"""Loading packages, ours and compressed-tensors', and rounding a checkpoint as it loads."""

import dataclasses
import json
import shutil
import warnings

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from evaluation.labelled import run_json, write_rows
from quantization.made import REQUEST, edit, gap, logits, weight_of
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModel, CompressedTensorsConfig

import onepass
from onepass.checkpoint.writing import write_checkpoint
from onepass.cli import main
from onepass.engine import tuning
from onepass.kernels import PLAIN
from onepass.kernels.onednn import PrepackedLinear
from onepass.model.network import weight_bytes
from onepass.quantization import int8
from onepass.quantization.config import Quantization
from onepass.quantization.linear import QuantizedLinear, SplitLinear
from onepass.quantization.projections import find_projections

SCHEMES = ["fp8", "int4", "nvfp4"]
DOWN = "language_model.layers.1.mlp.down_proj"


def load(folder, **options):
    return onepass.load(folder, "cpu", "float32", **options)


def assert_same_weights(model, theirs, once_model):
    """`theirs` is transformers' model, after compressed-tensors has unpacked it to BF16."""
    for path, parts in find_projections(once_model.engine.network):
        merged = model.engine.network.get_submodule(path)
        runs = merged if isinstance(merged, SplitLinear) else [merged]
        ours = torch.cat([weight_of(run) if isinstance(run, QuantizedLinear) else run.weight for run in runs])
        expected = torch.cat([theirs.get_submodule(name).weight for name in parts])
        torch.testing.assert_close(ours.bfloat16(), expected.bfloat16(), atol=0, rtol=0, msg=path)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_reads_what_we_write(quantized, once_model, scheme):
    folder, unpacking = quantized(scheme)[0], CompressedTensorsConfig(run_compressed=False)
    theirs = AutoModel.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=unpacking)
    assert_same_weights(load(folder), theirs, once_model)


@pytest.mark.parametrize("case", [*SCHEMES, "int4 symmetric"])
def test_we_read_what_compressed_tensors_writes(once_folder, once_model, tmp_path, case):
    fields = Quantization.published(case.split()[0]).to_json() | {"quantization_status": "initialized"}
    fields["config_groups"]["group_0"]["weights"] |= {"symmetric": True} if "symmetric" in case else {}
    theirs = AutoModel.from_pretrained(once_folder, dtype=torch.bfloat16).requires_grad_(False)
    apply_quantization_config(theirs, QuantizationConfig.model_validate(fields), show_progress=False)
    for index, module in enumerate(module for module in theirs.modules() if hasattr(module, "weight_scale")):
        groups, global_scale = module.weight.unflatten(1, (module.weight_scale.shape[1], -1)), None
        if case == "nvfp4":  # no two layers share either global scale
            global_scale = module.weight_global_scale.copy_(generate_gparam(groups.min(), groups.max()))
            module.input_global_scale.fill_(100 + index)
        arguments = module.quantization_scheme.weights
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), arguments, global_scale)
        module.weight_scale.copy_(scale)
        module.weight_zero_point.copy_(zero)
    folder = shutil.copytree(once_folder, tmp_path / "theirs")
    compressor = ModelCompressor.from_pretrained_model(theirs, quantization_format=fields["format"])
    compressor.compress_model(theirs)
    compressor.update_config(folder)
    save_file(
        {f"model.{name}": x.contiguous() for name, x in theirs.state_dict().items()}, folder / "model.safetensors"
    )

    model = load(folder)
    compressor.decompress_model(theirs)
    assert_same_weights(model, theirs, once_model)
    if case.startswith("int4"):  # the others round activations too
        weights = {name: theirs.state_dict()[name] for name in once_model.engine.network.checkpoint_tensors()}
        write_checkpoint(once_folder, tmp_path / "unpacked", tensors=weights)
        assert gap(logits(model), logits(load(tmp_path / "unpacked"))) < 0.03


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_example_configs_are_the_ones_we_write(data, scheme):
    examples = json.loads((data / "read-once/quantized/quantization_config.examples.json").read_bytes())
    assert Quantization.parse(examples[scheme]) == Quantization.published(scheme)


def test_layers_are_matched_by_class_name_or_expression():
    rules = Quantization("fp8", ("re:.*mlp", "model.a.o_proj"), ("b.mlp.up_proj", r"re:model\.c\."))
    names = ["a.mlp.up_proj", "a.o_proj", "b.o_proj", "b.mlp.up_proj", "c.mlp.up_proj"]
    assert [name for name in names if rules.covers(name)] == names[:2]


@pytest.mark.parametrize(("scheme", "bits"), [("fp8", 8), ("int4", 4), ("nvfp4", 4)])
def test_weights_stay_packed_and_merged(quantized, scheme, bits):
    with onepass.load(quantized(scheme)[0], "cpu", "bfloat16") as model:
        assert logits(model).isfinite().all()
        delta, attention = model.engine.network.language_model.layers[:2]
    for linear in (attention.self_attn.in_proj, attention.mlp.gate_up_proj):
        assert isinstance(linear, QuantizedLinear)
        assert 8 * weight_bytes(linear) < (bits + 2) * linear.in_features * linear.out_features
    if scheme == "fp8":
        assert isinstance(delta.linear_attn.in_proj, nn.Linear | PrepackedLinear)
    else:
        assert [run.out_features for run in delta.linear_attn.in_proj] == [384, 8]


@pytest.mark.parametrize(
    ("padded", "replayed", "accepted"), [(1.001, 1.001, True), (-1, -1, False), (1.001, 1.01, False)]
)
def test_the_self_check_allows_for_magnified_rounding_but_not_for_faults(
    quantized, monkeypatch, padded, replayed, accepted
):
    """Stand-ins for the fused kernels, their padding and the graphs each scale attention's output."""

    def scaled(factor):
        return dataclasses.replace(PLAIN, attend=lambda *inputs: PLAIN.attend(*inputs) * factor())

    engine = (model := load(quantized("nvfp4")[0])).engine
    in_graphs = scaled(lambda: replayed if engine.replays else padded)
    monkeypatch.setattr(pytest.importorskip("onepass.kernels.fused"), "FUSED", scaled(lambda: 0.999))
    monkeypatch.setattr(tuning, "Graphs", lambda *_: setattr(engine, "kernels", in_graphs))
    with model, warnings.catch_warnings(action="ignore", category=tuning.TunedPathWarning):
        assert (tuning.tune(engine, 1024).get(tuning.GRAPHS, 0) > tuning.GRAPH_TOLERANCE) == accepted


def group(fields):
    return fields["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        ("fp8", lambda c: c.update(quant_method="gptq"), "`quant_method`.*not 'gptq'"),
        ("fp8", lambda c: c.update(format="int-quantized"), "`format`.*not 'int-quantized'"),
        ("fp8", lambda c: c["config_groups"].update(more=group(c)), "`config_groups`"),
        ("fp8", lambda c: c.update(transform_config={"config_groups": {}}), "`transform_config`"),
        ("fp8", lambda c: group(c)["weights"].update(strategy="block"), "`weights.strategy`.*not 'block'"),
        ("fp8", lambda c: group(c)["input_activations"].update(dynamic=False), "`input_activations.dynamic`"),
        ("nvfp4", lambda c: group(c).update(input_activations=None), "`input_activations.num_bits`"),
        ("int4", lambda c: group(c).update(input_activations={"num_bits": 8}), "`input_activations`"),
        ("int4", lambda c: group(c)["weights"].update(actorder="group"), "`weights.actorder`"),
        ("int4", lambda c: group(c)["weights"].update(group_size=12), "`weights.group_size`"),
        ("int4", lambda c: group(c)["weights"].update(group_size=64), "down_proj has 96 inputs"),
        ("int4", lambda c: group(c)["weights"].update(group_size=16), r"weight_(scale|zero_point) has shape"),
        ("int4", lambda c: group(c)["weights"].update(symmetric=True), "holds .*weight_zero_point"),
        ("int4", lambda c: c["ignore"].append(DOWN), f"holds {DOWN}.weight_"),
        ("fp8", lambda c: c["ignore"].append(DOWN), f"{DOWN}.weight is stored as F8_E4M3"),
        ("fp8", lambda c: c["ignore"].pop(), "in_proj_z.weight is stored as BF16"),
        ("fp8", lambda c: c["ignore"].pop(0), "quantizes visual.blocks.0"),
        ("fp8", lambda c: c["ignore"].append("re:("), "`ignore`"),
        ("fp8", lambda c: c.update(config_groups=[group(c)]), "`config_groups`"),
    ],
)
def test_a_config_that_is_unsupported_or_untrue_is_refused(own_copy, scheme, change, message):
    with pytest.raises(onepass.CheckpointError, match=message):
        load(edit(own_copy(scheme), config=change))


@pytest.mark.parametrize(
    ("scheme", "suffix", "change"),
    [
        ("int4", "weight_shape", lambda x: x.flip(0)),
        ("int4", "weight_packed", lambda x: x.float()),
        ("nvfp4", "weight_scale", lambda x: x.bfloat16()),
        ("nvfp4", "weight_global_scale", lambda x: x * 0),
        ("nvfp4", "input_global_scale", lambda x: x * torch.nan),
    ],
)
def test_a_bad_tensor_is_refused_by_name(own_copy, scheme, suffix, change):
    name = f"{DOWN}.{suffix}"
    with pytest.raises(onepass.CheckpointError, match=name):
        load(edit(own_copy(scheme), tensors=lambda stored: stored.update({name: change(stored[name])})))


@pytest.mark.parametrize(("scheme", "most"), [("fp8", 0.2), ("int8", 0.08)])
def test_rounding_at_load(base_folder, base_model, capsys, scheme, most):
    if scheme == "int8" and not int8.is_available(torch.device("cpu")):
        pytest.skip("int8 needs an x86 CPU")
    model = load(base_folder, quantize=scheme)
    assert 0.001 < gap(logits(model), logits(base_model)) < most
    layers = [each.engine.network.language_model.layers for each in (model, base_model)]
    assert weight_bytes(layers[0]) < 0.33 * weight_bytes(layers[1])
    asked = run_json(capsys, "ask", base_folder, "--state", "Late.", "--noul", "Angry?", "--quantize", scheme)
    question = {"Angry?": {"type": "noul", "instructions": "Angry?"}}
    assert asked == model.system_one(state="Late.", questions=question)


def test_rounding_at_load_is_refused_where_it_cannot_be(base_folder, quantized):
    with pytest.raises(onepass.OnepassError, match="already quantized to int4"):
        load(quantized("int4")[0], quantize="fp8")
    with pytest.raises(onepass.OnepassError, match="needs an x86 CPU"):
        onepass.load(base_folder, "meta", "float32", quantize="int8")


def test_eval_rounds_the_model_but_not_its_reference(once_folder, requests_file, capsys):
    report = run_json(capsys, "eval", once_folder, requests_file, "--quantize", "fp8", "--against", once_folder)
    assert 1e-4 < report["agreement"]["gap_mean"] < 0.1


def test_a_package_can_be_calibrated_but_not_trained(quantized, tmp_path, capsys):
    folder, question = quantized("nvfp4")[0], {"angry": REQUEST["questions"]["angry"]}
    rows = [{"state": str(i), "questions": question, "expected": {"angry": i % 2 == 0}} for i in range(10)]
    labelled = write_rows(tmp_path / "rows.jsonl", rows)
    run_json(capsys, "calibrate", folder, labelled, "--out", tmp_path / "calibrated")
    assert torch.equal(logits(load(tmp_path / "calibrated")), logits(load(folder)))
    assert main(["finetune", str(folder), str(labelled), "--out", str(tmp_path / "trained")]) == 2
    assert "is a quantized package, which cannot be trained" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_manifest_counts_parameters_as_for_bf16(quantized, once_folder, tmp_path, scheme):
    write_checkpoint(once_folder, tmp_path / "bf16")
    folders = quantized(scheme)[0], tmp_path / "bf16"
    ours, source = (json.loads((folder / "MODEL_MANIFEST.json").read_bytes()) for folder in folders)
    assert ours["parameters"] == source["parameters"]
