"""Each Triton kernel against its plain version: in BF16 on a GPU, else in FP32 under Triton's interpreter."""

import pytest
import torch
from kernels.forests import DEVICE, DTYPE, FORESTS, RECALLED_TOKENS, delta_inputs, exact, lay_out, random

from onepass.kernels import PLAIN

FUSED = pytest.importorskip("onepass.kernels.fused").FUSED
TOLERANCE = 1e-2 if torch.bfloat16 == DTYPE else 2e-5


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.float() - expected).norm() <= TOLERANCE * expected.norm()


def compare(name, *arguments, rows=None):
    expected = getattr(PLAIN, name)(*map(exact, arguments))  # first, as a kernel may overwrite its inputs
    actual = getattr(FUSED, name)(*arguments)
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    assert_near(actual[0][:rows], expected[0][:rows])
    for pair in zip(actual[1:], expected[1:], strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("width", [48, 2560])
def test_look_up_reads_the_hosts_table(width):
    table, ids = random(9, width).cpu(), torch.tensor([8, 0, 3, 3], dtype=torch.int32, device=DEVICE)
    table = table.pin_memory() if ids.is_cuda else table
    assert torch.equal(FUSED.look_up(table, ids, random(4, width)).cpu(), table[[8, 0, 3, 3]])


@pytest.mark.parametrize("width", [48, 2560])
@pytest.mark.parametrize(("update", "bias"), [(False, False), (True, False), (True, True)])
def test_add_norm(width, update, bias):
    x = random(5, width) + 0.5
    compare("add_norm", x, random(5, width) if update else None, random(width), random(width) if bias else None, 1e-6)


@pytest.mark.parametrize("width", [96, 3584])
def test_swiglu(width):
    linear = torch.nn.Linear(40, 2 * width, bias=False, device=DEVICE, dtype=DTYPE).requires_grad_(False)
    y = random(3, 40, spread=3)
    assert_near(FUSED.swiglu(y, linear), PLAIN.swiglu(y.float(), linear.float()))


@pytest.mark.parametrize("rows", [1, 2200])
def test_swiglu_as_an_epilogue(rows):
    from onepass.kernels.fused.swiglu import gated_product

    y, weight = random(rows, 72), random(2 * 136, 72, spread=0.3)
    assert_near(gated_product(y, weight, 1.0), PLAIN.swiglu(y.float(), lambda y: y @ weight.float().T))


@pytest.mark.parametrize("depth", [3, 4])
@pytest.mark.parametrize(
    ("source", "target"),
    [((1, 1), (32, 32)), ((75, 41), (32, 32)), ((32, 33), (32, 64)), ((9, 900), (32, 32)), ((32, 32), (32, 32))],
)
def test_resize_is_exact(source, target, depth):
    pixels = torch.randint(256, (*source, depth), dtype=torch.uint8).to(DEVICE)
    assert torch.equal(FUSED.resize(pixels, *target), PLAIN.resize(pixels[..., :3].contiguous(), *target))


@pytest.mark.parametrize(("heads", "size", "pairs", "normed"), [(6, 256, 32, True), (3, 72, 36, False)])
def test_rotate(heads, size, pairs, normed):
    angles = torch.randn(7, pairs, device=DEVICE) * 10
    x = random(7, heads, 2, size)[:, :, 0]
    compare("rotate", x, angles.cos(), angles.sin(), random(size) if normed else None, 1e-6)


@pytest.mark.parametrize("forest", FORESTS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("at_readouts", [False, True])
def test_attend(forest, causal, at_readouts):
    layout, used, tokens = lay_out(FORESTS[forest], causal)
    q = random(len(layout.readouts) if at_readouts else tokens, 6, 256)
    gate = random(len(q), 6, 2, 256)[:, :, 1]
    k, v = random(tokens + RECALLED_TOKENS, 2, 2, 256).unbind(1)
    k[used:tokens] = v[used:tokens] = torch.nan
    compare("attend", q, k, v, gate, layout, at_readouts, rows=used)


@pytest.mark.parametrize("size", [64, 72])
def test_attend_as_the_tower_does(size):
    layout, used, tokens = lay_out([(200, None), (12, None)])
    compare("attend", *random(tokens, 3, 2, size).unbind(1), None, layout, rows=used)


def test_attend_finds_its_tile_among_many_segments():
    layout, used, tokens = lay_out([(1 + i % 3, None) for i in range(131)])
    compare("attend", *random(tokens, 3, 1, 16).unbind(1), None, layout, rows=used)


@pytest.mark.parametrize("forest", FORESTS)
@pytest.mark.parametrize(("key_heads", "heads"), [(2, 2), (1, 3)])
def test_delta_rule(forest, key_heads, heads):
    layout, used, tokens = lay_out(FORESTS[forest])
    projected, weights = delta_inputs(tokens, key_heads, heads)
    projected[used:] = torch.nan
    tails = random(layout.roots + 1, 3, len(weights.conv)) if layout.branching else None
    recalled = random(1, heads, 128, 128, spread=0.1).float() if "recalled" in forest else None
    compare("delta_rule", projected, weights, layout, tails, recalled, rows=used)


def test_delta_rule_on_one_repeated_token():
    """Equal keys, full writes and no decay make the chunk's triangular system as hard as it gets."""
    layout, _, tokens = lay_out([(130, None)], padding=0)
    projected, weights = delta_inputs(1, 2, 2)
    projected[:, -4:] = torch.tensor([-9.0, -9.0, 9.0, 9.0])
    compare("delta_rule", projected.repeat(tokens, 1), weights, layout, None, None)
