"""The fused products of quantized layers against the plain ones, in BF16: on a GPU, else under the interpreter."""

import dataclasses
import json
from unittest.mock import Mock

import pytest
import torch
from kernels.interpreter import teach_narrow_floats
from quantization.made import ROUNDINGS, gap, logits, randn
from torch.nn import functional as F
from torch.testing._internal.common_quantized import to_blocked

import onepass
from onepass.engine import tuning
from onepass.kernels import PLAIN, fused, onednn
from onepass.kernels.fused import FUSED, swiglu, tiles
from onepass.kernels.fused.quantized import fp4_cores, fp8, nibbles, slabs
from onepass.model import backbone
from onepass.quantization import numbers, nvfp4
from onepass.quantization.int4 import Int4Grid
from onepass.quantization.linear import join
from onepass.quantization.projections import LINEARS

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
E4M3 = torch.float8_e4m3fn
CASES = ["fp8", "nvfp4", "int4", "int4 symmetric", "int4 8", "int4 128", "int4 256"]
ROUNDING = 2e-3  # of a BF16 result whose sum is taken in another order
FP8_SUMS = ROUNDING if DEVICE.type == "cpu" else 1e-2  # Hopper's FP8 cores keep 14 bits of a partial sum
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy's, about the NaN in padding


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(nibbles, "FEW_TOKENS", 256)  # so that the interpreter reaches both products quickly
    if DEVICE.type == "cpu":
        teach_narrow_floats(monkeypatch)
        monkeypatch.setattr(onednn, "is_available", lambda *_: False)
        monkeypatch.setattr(fp8, "has_cores", lambda device: True)
    elif not fp8.has_cores(DEVICE):
        pytest.skip("this card has no FP8")


def packed(case, rows, columns, seed=0):
    scheme, _, variant = case.partition(" ")
    weight = randn(rows, columns, seed=seed) ** 3 * torch.logspace(-4, 0, rows)[:, None]  # some scales are subnormal
    weight[:, :16], weight[-1, -1] = 0, 100
    tensors = dict((Int4Grid(int(variant)).round if variant.isdigit() else ROUNDINGS[scheme])(weight))
    if variant == "symmetric":
        del tensors["weight_zero_point"]
    return tensors


def published(case, rows, columns):
    return LINEARS[case.split()[0]]([packed(case, rows, columns)]).to(DEVICE)


def layer(case, rows, columns):
    slabs.arrange(linear := published(case, rows, columns))
    return linear


def tokens(count, width):
    return randn(count, width, seed=count).to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("case", CASES[1:])
def test_weights_unpack_exactly(case):
    arranged, every = layer(case, 43, 256), slice(0, 43)
    slabs.arrange(arranged)  # a second time changes nothing
    assert slabs.is_arranged(arranged)
    _, weight, factor = nibbles.as_dense(tokens(1, 256), arranged)
    for linear in (published(case, 43, 256), arranged):
        if case == "nvfp4":
            assert torch.equal(weight * round(factor * linear.divisor), linear.unpack(every))
        else:
            assert torch.equal(weight, linear.unpack(every, torch.bfloat16))


@pytest.mark.parametrize("buffers_done", [1, 2])
def test_a_layer_is_still_right_if_memory_runs_out_while_arranging_it(buffers_done, monkeypatch):
    linear, x = published("int4", 48, 256), tokens(3, 256)
    expected, steps = linear(x), iter([slabs._by_slab] * buffers_done + [Mock(side_effect=torch.OutOfMemoryError)])
    monkeypatch.setattr(slabs, "_by_slab", lambda *arguments: next(steps)(*arguments))
    with pytest.raises(torch.OutOfMemoryError):
        slabs.arrange(linear)
    assert torch.equal(FUSED.project(x, linear), expected)


@pytest.mark.parametrize("count", [1, 70, 130, 260])
@pytest.mark.parametrize("case", CASES)
def test_project(case, count):
    linear, x = layer(case, 80, 512), tokens(count + 1, 512)
    x[-1, 77] = torch.nan
    out = FUSED.project(x, linear)
    assert gap(out[:-1], linear(x[:-1])) < (FP8_SUMS if case == "fp8" else ROUNDING)
    assert out[-1].isnan().all()


@pytest.mark.parametrize("case", ["int4", "nvfp4"])
@pytest.mark.parametrize("tiling", [nibbles.ROOMY_TILING, nibbles.Tiling(64, 4, 2, 1)])
@pytest.mark.parametrize("tile_count", [5, 11])
def test_whole_and_split_tiles_fill_their_own_columns(case, tiling, tile_count):
    linear, x = layer(case, tile_count * tiling.rows - 8, 1408), tokens(3, 1408)
    out = x.new_zeros(len(x) + 1, linear.out_features + 32)
    assert gap(nibbles.product(x, linear, out[:-1, 16:-16], tiling), linear(x)) < ROUNDING
    assert out.count_nonzero() == out[:-1, 16:-16].count_nonzero()


@pytest.mark.parametrize("scheme", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("count", [5, 260])
def test_a_projection_with_an_unquantized_part(scheme, count):
    parts = [packed(scheme, 32, 128), packed(scheme, 16, 128, seed=1), randn(8, 128).bfloat16()]
    linear, x = join(parts, LINEARS[scheme]).to(DEVICE), tokens(count, 128)
    slabs.arrange(linear)
    actual, expected = FUSED.project(x, linear), linear(x)
    gaps = map(gap, *(out.split([32, 16, 8], dim=1) for out in (actual, expected)))
    assert max(gaps) < (FP8_SUMS if scheme == "fp8" else ROUNDING)
    if scheme != "fp8" or DEVICE.type == "cpu":  # a GPU's FP8 sums are too coarse to compare value by value
        torch.testing.assert_close(actual, expected, atol=0.01, rtol=2**-6)


@pytest.mark.parametrize(("case", "columns"), [("fp8", 40), ("int4", 96), ("int4 24", 384), ("nvfp4", 48)])
def test_a_layer_that_no_kernel_takes_runs_plain(case, columns):
    linear, x = layer(case, 16, columns), tokens(3, columns)
    assert torch.equal(FUSED.project(x, linear), linear(x))


@pytest.mark.parametrize("case", ["int4", "nvfp4"])
def test_swiglu_as_the_epilogue_of_unpacked_weights(case, monkeypatch):
    monkeypatch.setattr(tiles, "is_roomy", lambda device: True)
    monkeypatch.setattr(swiglu, "MIN_PRODUCT_ROWS", 260)
    monkeypatch.delattr(swiglu, "project")
    linear, y = layer(case, 96, 128), tokens(260, 128)
    assert gap(FUSED.swiglu(y, linear), PLAIN.swiglu(y, linear)) < 0.01


def assert_rounded_as_plain(rounded, x):
    codes, scales = layer("fp8", 16, 32).prepare(x.cpu())
    assert torch.equal(rounded.scales.cpu(), scales)
    assert torch.equal(rounded.codes.float().cpu(), codes)


@pytest.mark.parametrize("width", [48, 4352])
def test_fp8_rounds_exactly(width):
    x = tokens(6, width) ** 5 * torch.logspace(-20, 20, 6).to(DEVICE, torch.bfloat16)[:, None]
    x[2], x[3, 0], x[3, 1:] = 0, 448, torch.arange(width - 1).clamp(max=447)  # with ties
    assert_rounded_as_plain(fp8.round_rows(x), x)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_norm_rounds_for_an_fp8_layer(mixed):
    reader = join([packed("fp8", 16, 80), *[randn(8, 80).bfloat16()][:mixed]], LINEARS["fp8"]).to(DEVICE)
    (total, normed), (same_total, rounded) = (
        FUSED.add_norm(tokens(7, 80), tokens(8, 80)[1:], tokens(1, 80)[0], None, 1e-6, each) for each in (None, reader)
    )
    assert torch.equal(total, same_total)
    assert_rounded_as_plain(rounded, normed)
    assert torch.equal(rounded.exact, normed) if mixed else rounded.exact is None
    assert gap(FUSED.project(rounded[4:], reader), reader(normed[4:])) < FP8_SUMS


def test_swiglu_rounds_for_an_fp8_layer():
    gate_up, y = layer("fp8", 2 * 2080, 32), tokens(3, 32)
    assert_rounded_as_plain(FUSED.swiglu(y, gate_up, layer("fp8", 16, 2080)), FUSED.swiglu(y, gate_up))


@pytest.mark.parametrize(("count", "other_way"), [(3, (swiglu, "gated_product")), (130, (fp8, "rounded_swiglu"))])
def test_swiglu_applies_the_scales_of_an_fp8_product(count, other_way, monkeypatch):
    monkeypatch.setattr(tiles, "is_roomy", lambda device: True)
    monkeypatch.setattr(swiglu, "MIN_PRODUCT_ROWS", 130)
    monkeypatch.delattr(*other_way)
    gate_up, y = layer("fp8", 2 * 2080, 32), tokens(count, 32)
    actual = FUSED.swiglu(fp8.round_rows(y), gate_up, layer("fp8", 16, 2080)).restored(torch.float32)
    expected = PLAIN.swiglu(y.float(), gate_up)
    assert ((actual - expected).abs() <= expected.abs() / 12 + expected.abs().amax(1, keepdim=True) / 1e4).all()


def unpacked(nibble_pairs, tiled_scales):
    """Levels times scales, by PyTorch's own account of the cores' layout."""
    signed = torch.tensor([sign * value for sign in (1, -1) for value in numbers.E2M1_MAGNITUDES], device=DEVICE)
    levels = signed[numbers.unpack_nibbles(nibble_pairs).long()]
    rows, blocks = len(levels), levels.shape[1] // 16
    places = to_blocked(torch.arange(1, rows * blocks + 1, device=DEVICE).view(rows, blocks))
    assert not tiled_scales.float()[places == 0].any()
    return levels * tiled_scales.float()[places.argsort()[-rows * blocks :]].view(rows, -1).repeat_interleave(16, 1)


def assert_nvfp4_rounds_to(x, global_scale, expected):
    linear = layer("nvfp4", 16, x.shape[1])
    linear.input_scale = global_scale
    assert torch.equal(nibbles._prepared(x, linear, False).float(), expected)
    assert torch.equal(unpacked(*fp4_cores.pack_tokens(x, global_scale)), expected)


@pytest.mark.parametrize(("count", "width"), [(131, 128), (3, 2112)])
def test_nvfp4_rounds_exactly(count, width):
    x, global_scale = tokens(count, width) ** 5, torch.tensor([37.3], device=DEVICE)  # the largest blocks saturate
    x[0] *= 1e-4
    assert_nvfp4_rounds_to(x, global_scale, nvfp4.round_tokens(x.cpu(), global_scale.cpu()).to(DEVICE))


def test_nvfp4_rounds_the_published_activations(data):
    case = json.loads((data / "read-once/quantized/vectors.json").read_bytes())["nvfp4_activations"]
    x, global_scale, expected = (
        torch.tensor(case[name]["values"], device=DEVICE) for name in ("input", "input_global_scale", "dequantized")
    )
    assert_nvfp4_rounds_to(x.bfloat16(), global_scale, (expected * global_scale).bfloat16().float())


def emulated_cores(a, b, a_scales, a_recipe, b_scales, b_recipe, *swizzles, scaled_mm=F.scaled_mm, **options):
    """Stands in for `scaled_mm`, whose own checks of the arguments run on the meta device."""
    outlines = [[scale.to("meta") for scale in scales] for scales in (a_scales, b_scales)]
    out = scaled_mm(a.to("meta"), b.to("meta"), outlines[0], a_recipe, outlines[1], b_recipe, *swizzles, **options)
    return (unpacked(a, a_scales[0]) @ unpacked(b.T, b_scales[0]).T * a_scales[1] * b_scales[1]).to(out.dtype)


def test_fp4_cores_are_given_what_they_read(monkeypatch):
    if not fp4_cores.is_present(DEVICE):
        monkeypatch.setattr(F, "scaled_mm", emulated_cores)
    linear, x = published("nvfp4", 144, 192), tokens(5, 192)
    fp4_cores.adopt(linear)
    assert torch.equal(linear.core_scales, to_blocked(linear.scales))
    assert gap(fp4_cores.product(x, linear), linear(x)) < ROUNDING
    x[2, 77] = torch.nan
    assert fp4_cores.product(x, linear).isnan().all(1).tolist() == [False, False, True, False, False]


@pytest.fixture
def tune_products(monkeypatch):
    """Checks the products alone, on short inputs and with no graphs, which is what the interpreter can do."""

    def tune(model, *names):
        monkeypatch.setattr(fused, "FUSED", dataclasses.replace(PLAIN, **{n: getattr(FUSED, n) for n in names}))
        monkeypatch.setattr(tuning, "Graphs", lambda *_: None)
        monkeypatch.setattr(tuning, "SHORT", 3)
        monkeypatch.setattr(tuning, "LONG", 2)
        return tuning.tune(model.engine, 1024)

    return tune


on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU checks itself whenever a model loads")


@on_cpu
@pytest.mark.filterwarnings("error::onepass.engine.tuning.TunedPathWarning")
def test_an_fp8_network_passes_rounded_tokens_and_its_self_check(two_layers, tune_products, monkeypatch):
    request = {"state": "", "questions": {"q": {"type": "noul", "instructions": "?"}}}
    with onepass.load(two_layers, "cpu", "bfloat16", quantize="fp8") as model:
        expected = logits(model, request)
        monkeypatch.setattr(backbone, "MLP_SLICE", 60)
        assert tune_products(model, "project", "add_norm", "swiglu")["project"] < 0.01
        assert gap(logits(model, request), expected) < 0.15


@on_cpu
@pytest.mark.parametrize("spoil", [1, 1.2])
def test_fp4_cores_are_used_only_if_they_pass(two_layers, tune_products, monkeypatch, recwarn, spoil):
    monkeypatch.setattr(fp4_cores, "is_present", lambda device: True)
    monkeypatch.setattr(F, "scaled_mm", lambda *inputs, **options: emulated_cores(*inputs, **options) * spoil)
    with onepass.load(two_layers, "cpu", "bfloat16") as model:
        mlp = model.engine.network.language_model.layers[-1].mlp
        mlp.gate_up_proj = published("nvfp4", mlp.gate_up_proj.out_features, mlp.gate_up_proj.in_features)
        assert tune_products(model, "project", "swiglu")["swiglu"] < 0.01
        assert (mlp.gate_up_proj.core_scales is not None) == (spoil == 1)
        assert slabs.is_arranged(mlp.gate_up_proj) == (spoil != 1)
    assert any("emulating NVFP4" in str(warning.message) for warning in recwarn) == (spoil != 1)


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    from onepass.checkpoint import synthetic

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(synthetic.TEXT_CONFIG, "layer_types", ["linear_attention", "full_attention"])
        patch.setitem(synthetic.TEXT_CONFIG, "num_hidden_layers", 2)
        return synthetic.write_random_checkpoint(tmp_path_factory.mktemp("ck") / "two")


@pytest.mark.skipif(DEVICE.type == "cpu", reason="there is no GPU")
@pytest.mark.parametrize("count", [37, 300])
@pytest.mark.parametrize("case", CASES[:3])
@pytest.mark.parametrize("kernels", [PLAIN, FUSED], ids=["plain", "fused"])
def test_a_cuda_graph_gives_the_cpus_product(kernels, case, count):
    linear, x = layer(case, 256, 512), tokens(count, 512)
    padded = x.new_full((count + 27, 512), torch.nan)
    kernels.project(padded, linear)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernels.project(padded, linear)
    padded[:count] = x
    graph.replay()
    assert gap(out[:count].cpu(), linear.cpu()(x.cpu())) < 0.01


@pytest.mark.skipif(DEVICE.type == "cpu", reason="there is no GPU")
@pytest.mark.parametrize("case", ["int4", "nvfp4"])
def test_a_large_product_repeats_bit_for_bit(case, monkeypatch):
    """A race between decoding and multiplying would show only on a full card."""
    monkeypatch.undo()
    linear, x = layer(case, 17408, 5120), tokens(128, 5120)
    first = FUSED.project(x, linear)
    assert gap(first, linear(x)) < ROUNDING
    assert all(torch.equal(FUSED.project(x, linear), first) for _ in range(200))
