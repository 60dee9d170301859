"""Every kernel family, chosen by hand, on the inputs that kernels get wrong."""

import math
import random

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    WHERE,
    Product,
    assert_right,
    exact,
    operands,
    randn,
)

from tilewright import ops
from tilewright.ops._matmul.space import space
from tilewright.ops._matmul.task import MatmulTask

pytestmark = pytest.mark.private_api


def one_of_each_family(product, rng=None):
    """Packed and slid variants count as families of their own."""
    configs = list(space(product.problem, DEVICE, "default").members)
    (rng or random.Random(0)).shuffle(configs)
    if DEVICE.interpreted:  # where few large tiles take less time than many small ones
        configs.sort(key=lambda c: -min(c.programs(product.problem, DEVICE) // 12, 9))
    chosen = list({(c.family.name, c.pack_a or c.pack_b, c.slide): c for c in configs}.values())
    product.start_compiling(chosen)
    return chosen


def check_every_family(product, rng=None):
    configs = one_of_each_family(product, rng)
    for config in configs:
        product.check(config)
    return {config.family.name for config in configs}


def scattered(rng, tensor):
    """The same values under a random layout, in a buffer that is NaN everywhere else."""
    order = list(range(tensor.dim()))
    rng.shuffle(order)
    aligned = rng.random() < 0.5
    strides, covered = [0] * tensor.dim(), 1 if aligned else rng.choice([1, 1, 1, 3])
    for axis in order:
        strides[axis] = covered
        covered *= tensor.shape[axis]
        covered += -covered % 8 if aligned else rng.randrange(3)
    offset = 0 if aligned else rng.randrange(4)
    buffer = tensor.new_full((offset + covered,), math.nan)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_strides_and_epilogues(seed):
    rng = random.Random(seed)
    m, n = (rng.choice([1, rng.randint(2, 40), rng.randint(41, 200), 64]) for _ in range(2))
    k = rng.choice([1, rng.randint(2, 100), rng.randint(500, 1100), 256])
    dtype, batch = rng.choice(DTYPES), rng.choice([(), (), (3,)])
    a, b = operands(m, n, k, dtype, batch=batch)
    extras = {"activation": rng.choice(list(ACTIVATIONS)), "alpha": rng.choice([1, 1, -0.5])}
    for name in ("bias", "residual"):
        if shape := rng.choice([None, (n,), (m, 1), (*batch, m, n)]):
            extras[name] = scattered(rng, randn(*shape, dtype=dtype))
    out = scattered(rng, randn(*batch, m, n, dtype=rng.choice([dtype, dtype, torch.float32])))
    product = Product(scattered(rng, a), scattered(rng, b), out, **extras)
    assert "pointer" in check_every_family(product, rng)
    written = out.new_empty(0).set_(out.untyped_storage()).isfinite().sum()
    assert written == out.numel()


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_every_layout_on_every_family(layout):
    families = check_every_family(Product(*operands(72, 48, 1104, torch.bfloat16, layout)))
    assert families >= {"pointer", "split_k"} | ({"tma"} if DEVICE.has_tma else set())


@pytest.mark.parametrize(
    "make_a",
    [
        pytest.param(lambda: randn(64, 65)[:, :64], id="row stride 65"),
        pytest.param(lambda: randn(64 * 64 + 1)[1:].view(64, 64), id="base one element off"),
        pytest.param(lambda: randn(64, 1).T, id="one row, transposed"),
        pytest.param(lambda: randn(64, 63).T, id="63 rows, transposed"),
        pytest.param(lambda: randn(1, 64).expand(64, 64), id="row stride 0"),
        pytest.param(lambda: randn(64, 1).expand(64, 64), id="column stride 0"),
        pytest.param(lambda: randn(600).unfold(0, 64, 8)[:64], id="overlapping rows"),
    ],
)
def test_awkward_operands(ours, make_a):
    aligned, b = operands(64, 64, 64)
    a = make_a()
    check_every_family(Product(a, b))
    ops.mm(aligned, b)  # a choice that must not be reused
    assert_right(ops.mm(a, b), exact(a, b))
    assert_right(ops.mm(b, a.T), exact(b, a.T))
    keys = [MatmulTask(Product(x, b).problem, DEVICE).key() for x in (a, aligned)]
    assert keys[0] != keys[1]


def test_unaligned_operands_can_be_packed():
    product = Product(*operands(130, 257, 259, layout="nn"))
    assert any(
        c.family.name == "pointer" and c.pack_a and c.pack_b for c in one_of_each_family(product)
    )
    check_every_family(product)


@pytest.mark.parametrize("columns", [466, 464])
def test_columns_beside_out_are_untouched(columns):
    buffer = torch.full((70, 512), 7.0, dtype=torch.float16, device=WHERE)
    check_every_family(Product(*operands(66, columns, 64), out=buffer[:66, :columns]))
    assert (buffer[:, columns:] == 7).all() and (buffer[66:] == 7).all()


def test_a_few_rows_with_a_huge_stride():
    stride = 2**30 + 64  # fits 32 bits, while the third row's offset does not
    storage = torch.empty(2 * stride + 128, dtype=torch.float16, device=WHERE)
    values, b = operands(3, 64, 64)
    a = storage.as_strided((3, 64), (stride, 1)).copy_(values)
    product = Product(a, b, out=storage.as_strided((3, 64), (stride, 1), 64))
    assert product.problem.canonical().needs_wide_index
    check_every_family(product)
    assert_right(ops.mm(a, b), exact(a, b))


def test_shared_tiles_give_the_same_bits_every_time():
    product = Product(
        *operands(32, 32, 4096, torch.float16), out=randn(32, 32, dtype=torch.float32)
    )
    configs = [c for c in one_of_each_family(product) if c.family.name in ("split_k", "stream_k")]
    assert configs
    for config in configs:
        first = product.run(config).clone()
        assert all(torch.equal(product.run(config), first) for _ in range(3))


def test_fp32_is_exact_to_fp32_unless_tf32_is_on(ours):
    a, b = operands(64, 64, 256, torch.float32)
    assert_right(ops.mm(a, b), exact(a, b), atol=5e-6)
