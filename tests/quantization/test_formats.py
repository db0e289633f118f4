"""The stored formats and the layers' arithmetic."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from quantization.made import ROUNDINGS, gap, randn, weight_of

from onepass.quantization import fp8, int8, numbers, nvfp4
from onepass.quantization.int4 import Int4Grid, Int4Linear
from onepass.quantization.linear import SplitLinear, join
from onepass.quantization.projections import LINEARS

E4M3 = torch.float8_e4m3fn
NEEDS_X86 = pytest.mark.skipif(not int8.is_available(torch.device("cpu")), reason="int8 needs an x86 CPU")
STORED = ["fp8", "int4", "nvfp4"]
SCHEMES = [*STORED, pytest.param("int8", marks=NEEDS_X86)]


@pytest.fixture(scope="module")
def vectors(data):
    def tensor(fields):
        if "bytes" in fields:
            return torch.tensor(fields["bytes"], dtype=torch.uint8).view(E4M3)
        return torch.tensor(fields["values"], dtype=getattr(torch, fields["dtype"])) if "values" in fields else fields

    return json.loads((data / "read-once/quantized/vectors.json").read_bytes(), object_hook=tensor)


def layer(scheme, weight):
    return LINEARS[scheme]([ROUNDINGS[scheme](weight)])


@pytest.mark.parametrize("case", ["int4_asymmetric", "int4_symmetric", "fp8", "nvfp4"])
def test_published_weight_vectors(vectors, case):
    linear = LINEARS[case.split("_")[0]]([vectors[case]["tensors"] | {"input_global_scale": torch.ones(1)}])
    assert torch.equal(weight_of(linear).bfloat16(), vectors[case]["dequantized"])
    if case.startswith("int4"):  # which leaves activations alone
        assert torch.equal(linear(torch.eye(64).bfloat16()).T, vectors[case]["dequantized"])


def test_published_activation_vectors(vectors):
    case = vectors["nvfp4_activations"]
    x, global_scale = case["input"], case["input_global_scale"]
    scales = nvfp4.block_scales(x.view(4, -1, 16), global_scale)
    assert torch.equal(scales[..., 0], case["block_scales"].float())
    values = nvfp4.levels(x.view(4, -1, 16), scales, global_scale) * (scales / global_scale)
    assert torch.equal(values.flatten(1), case["dequantized"])
    torch.testing.assert_close(nvfp4.round_tokens(x, global_scale) / global_scale, case["dequantized"])


def test_e4m3_is_pytorchs_at_every_code_and_every_tie():
    codes = torch.tensor([code for code in range(-128, 128) if code & 127 != 127], dtype=torch.int8)  # not NaN
    values = codes.view(E4M3).float()
    assert torch.equal(numbers.decode_e4m3(codes, torch.bfloat16).float(), values)
    ties = values.sort().values.unfold(0, 2, 1).mean(1)
    x = torch.cat([values, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), torch.tensor([1e9, -500])])
    assert torch.equal(numbers.round_e4m3(x), x.clamp(-448, 448).to(E4M3).float())


def test_e2m1_ties_go_to_the_even_index():
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.01, 100, -0.26, -2.5])
    assert numbers.round_e2m1(x).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 6, -0.5, -2]


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 15)), min_size=1))
def test_nibbles_survive_packing(pairs):
    nibbles = torch.tensor(pairs, dtype=torch.uint8).flatten()
    assert numbers.pack_nibbles(nibbles).tolist() == [low + 16 * high for low, high in pairs]
    assert torch.equal(numbers.unpack_nibbles(numbers.pack_nibbles(nibbles)), nibbles)


@given(st.integers(1, 20), st.integers(1, 3), st.sampled_from([8, 32]), st.floats(-3, 3), st.integers(-12, 6))
def test_int4_is_within_half_a_step(rows, groups, size, shift, power):
    weight = (randn(rows, groups * size) + shift) * 2.0**power
    packed = Int4Grid(size).round(weight)
    steps = packed["weight_scale"].float().repeat_interleave(size, 1)
    assert ((weight_of(Int4Linear([packed])) - weight).abs() <= 0.57 * steps).all()  # the scale is rounded too


@given(st.integers(1, 9), st.integers(1, 4), st.integers(-12, 6), st.integers(0, 99))
def test_nvfp4_stores_what_its_grid_chose(rows, blocks, power, seed):
    weight = randn(rows, 16 * blocks, seed=seed) ** 3 * 2.0**power
    weight[0, :16] = 0
    grid = nvfp4.Nvfp4Grid.spanning(weight, weight)
    scales = grid.fit(grid.grouped(weight))
    snapped = grid.snap(grid.grouped(weight), scales)
    torch.testing.assert_close(weight_of(nvfp4.Nvfp4Linear([grid.pack(snapped, scales)])), snapped.flatten(1))


def test_fp8_product_follows_the_formula():
    packed, x = fp8.quantize(randn(32, 64)), (randn(5, 64, seed=1) * torch.logspace(-3, 3, 5)[:, None]).bfloat16()
    x[2] = 0
    a = x.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
    rounded = (x.float() * (1 / a)).clamp(-448, 448).to(E4M3).float()
    expected = rounded @ packed["weight"].float().T * a * packed["weight_scale"].float().T
    torch.testing.assert_close(fp8.Fp8Linear([packed])(x), expected.bfloat16(), atol=0, rtol=2**-7)


def test_nvfp4_product_follows_the_formula(vectors):
    case = vectors["nvfp4_activations"]
    linear = nvfp4.Nvfp4Linear([vectors["nvfp4"]["tensors"] | {"input_global_scale": case["input_global_scale"]}])
    torch.testing.assert_close(linear(case["input"].float()), case["dequantized"] @ weight_of(linear).T)
    assert torch.equal(linear(case["input"]), linear(case["input"].float()).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_token_is_near_exact_whatever_its_neighbours(scheme, dtype):
    weight, x = randn(40, 64), randn(21, 64, seed=1).to(dtype)
    linear, padded = layer(scheme, weight), x.clone()
    padded[3], padded[7, 5], padded[9] = torch.nan, torch.inf, 1e30
    real = [row for row in range(len(x)) if row not in (3, 7, 9)]
    assert torch.equal(linear(padded)[real], linear(x)[real])
    assert gap(linear(x), x.float() @ weight.T) < {"int8": 0.02, "fp8": 0.05, "int4": 0.1, "nvfp4": 0.16}[scheme]
    assert linear(x).dtype == dtype
    assert linear(x[:0]).shape == (0, 40)


@pytest.mark.parametrize("scheme", STORED)
def test_tiles_give_the_whole_product(scheme):
    linear, x = layer(scheme, randn(43, 64)), randn(21, 64, seed=1)
    whole = linear(x)
    linear.tile_tokens, linear.tile_rows = 8, 16
    torch.testing.assert_close(linear(x), whole)


@pytest.mark.parametrize("scheme", STORED)
def test_the_product_never_reads_a_value_on_the_host(scheme):
    """Tensors on the meta device have none to read, which is what a CUDA graph's capture needs."""
    linear = layer(scheme, randn(32, 64)).to("meta")
    assert linear(torch.empty(5000, 64, dtype=torch.bfloat16, device="meta")).shape == (5000, 32)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("first_rows", [16, 5])
def test_joined_parts_answer_as_they_do_apart(scheme, first_rows):
    weights, x = [randn(rows, 64, seed=rows) * rows for rows in (first_rows, 24, 3, 4)], randn(6, 64)
    joined = join([*map(ROUNDINGS[scheme], weights[:2]), *weights[2:]], LINEARS[scheme])
    apart = [layer(scheme, weight)(x) for weight in weights[:2]] + [x @ weight.T for weight in weights[2:]]
    torch.testing.assert_close(joined(x), torch.cat(apart, 1), atol=1e-3, rtol=1e-5)
    assert len(joined) == (3 if scheme == "nvfp4" or (scheme, first_rows) == ("int4", 5) else 2)


def test_nvfp4_parts_with_different_input_scales_stay_apart():
    weight, x = randn(16, 64), randn(6, 64, seed=1)
    parts = [nvfp4.Nvfp4Grid.spanning(weight, torch.tensor(largest)).round(weight) for largest in (8.0, 0.5)]
    joined = join(parts, nvfp4.Nvfp4Linear)
    assert isinstance(joined, SplitLinear)
    assert torch.equal(joined(x), torch.cat([nvfp4.Nvfp4Linear([part])(x) for part in parts], 1))


@NEEDS_X86
def test_int8_does_not_overflow_at_the_ends_of_its_range():
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    torch.testing.assert_close(layer("int8", signs)(signs), signs @ signs.T)


@NEEDS_X86
def test_nor_does_it_without_vnni():
    code = (
        "import torch; from onepass.quantization.int8 import Int8Linear, quantize; x = torch.ones(3, 256); "
        "torch.testing.assert_close(Int8Linear([quantize(x)])(x), x @ x.T)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
