"""The dense Hopper kernel's narrowed tiles, swapped operands and clusters."""

import random
import re
import subprocess

import pytest
import torch
import triton
from helpers import DEVICE, Product, dense_problem, operands, randn

from tilewright._core.device import DEVICES
from tilewright._core.search.space import Table
from tilewright._gpu.program import start_compiling, wait_for_binaries
from tilewright._triton import clusters, im2col
from tilewright.ops._gemm import space as common
from tilewright.ops._gemm.families import COOPERATIVE, PING_PONG, STREAM_K
from tilewright.ops._matmul.config import DenseConfig
from tilewright.ops._matmul.task import MatmulTask

H100 = DEVICES["h100"]
VARIANTS = [
    DenseConfig(COOPERATIVE, 128, 112, 64, 8, 5),
    DenseConfig(COOPERATIVE, 128, 232, 64, 8, 3, group_m=1, swap=1),
    DenseConfig(COOPERATIVE, 64, 8, 64, 4, 12, group_m=1, swap=1),
    DenseConfig(COOPERATIVE, 192, 152, 64, 12, 3, group_m=1, swap=1, staging=1),
    DenseConfig(PING_PONG, 128, 104, 64, 8, 4, group_m=1, swap=1),
    DenseConfig(COOPERATIVE, 128, 256, 64, 8, 3, cluster=2),
    DenseConfig(COOPERATIVE, 256, 176, 64, 8, 3, cluster=2, slide=1, staging=1),
    DenseConfig(PING_PONG, 128, 192, 64, 8, 4, cluster=2),
]


def instructions(config, tmp_path):
    plan = MatmulTask(dense_problem(900, 4096, 4096), H100).plan(config.candidate())
    (binary,) = wait_for_binaries(start_compiling(plan, H100), H100)
    assert binary.resources.spill_bytes == 0
    (file := tmp_path / "kernel.cubin").write_bytes(binary.image)
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file], text=True)


def test_one_instruction_covers_a_narrowed_tile(tmp_path):
    assert set(re.findall(r"HGMMA\.(\w+)", instructions(VARIANTS[1], tmp_path))) == {"64x232x16"}


def test_a_cluster_multicasts_b_alone(tmp_path):
    loads = re.findall(r"UTMALDG\S*", instructions(VARIANTS[5], tmp_path))
    assert sorted("MULTICAST" in load for load in loads) == [False, False, True]


@pytest.mark.parametrize(("feature", "mark"), [(im2col, "im2col_image"), (clusters, "multicast")])
def test_one_marked_load_in_an_unknown_form_fails_the_compilation(feature, mark):
    load = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
    load += " [%r1], [%rd1, {%r2, %r3, %r4}], [%r5];"
    marked = f"/* {mark} begins */ %s /* {mark} ends */"
    assert load not in feature.rewrite(marked % load)
    with pytest.raises(RuntimeError, match="in a new way"):
        feature.rewrite(marked % (load + load.replace(".3d.", ".3d.cta_group::1.")))


@pytest.mark.parametrize("seed", range(4))
def test_the_space_keeps_every_config_that_a_store_may_name(seed):
    draw = random.Random(seed)
    sizes = [int(2 ** draw.uniform(3, 13)) for _ in range(3)]
    problem = dense_problem(*sizes, layout=draw.choice(["nt", "nn", "tn"]))
    for effort in ("default", "exhaustive"):
        ours = MatmulTask(problem, H100).space(effort).members
        assert set(common.space(problem, H100, effort).members) <= set(ours)


def test_rows_that_no_tile_divides_go_on_the_instructions_width():
    pick = MatmulTask(dense_problem(900, 4096, 4096), H100).rank(("triton",), "default")[0]
    config = DenseConfig.of(pick.candidate)
    assert config.swap and -900 % config.block_n < 32


def test_only_a_large_product_is_handicapped_and_a_cluster_least():
    small, large = (
        MatmulTask(dense_problem(m, 4096, 4096), H100).rank(("triton",), "default")
        for m in (1024, 4096)
    )
    assert {estimate.handicap for estimate in small} == {1}
    thriftiest = min(large, key=lambda estimate: estimate.handicap)
    assert DenseConfig.of(thriftiest.candidate).cluster == 2 and thriftiest.handicap == 1


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_clusters_are_offered_for_weights_along_k_alone(layout):
    space = MatmulTask(dense_problem(4096, 4096, 4096, layout=layout), H100).space("default")
    assert (space.table.columns.cluster == 2).any() == layout.endswith("t")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "fused", "batched", "weights along n", "to fp32"])
def test_each_variant_on_ragged_shapes(kind):
    """They have many waves or less than one, an odd number of tiles, and from 1 to 73 steps."""
    if not DEVICE.runs_hopper_kernel:
        pytest.skip("needs Hopper")
    jobs, layout = [], "nn" if kind == "weights along n" else "nt"
    for m, n, k in [(2907, 2824, 1160), (329, 776, 4616), (299, 136, 56)]:
        a, b = operands(m, n, k, layout=layout, batch=(3,) * (kind == "batched"))
        extras = {"bias": randn(n), "activation": "gelu"} if kind == "fused" else {}
        out = a.new_empty(m, n, dtype=torch.float32) if kind == "to fp32" else None
        product = Product(a, b, out, **extras)
        usable = [c for c in VARIANTS if c.may_narrow(product.problem) or c.block_n % 64 == 0]
        whole = Table.of(DenseConfig, usable)
        shared = whole.of_family(COOPERATIVE)
        c = (streamed := STREAM_K.sharing(shared, product.problem, DEVICE, False)).columns
        configs = (whole + streamed.where(c.slice_steps(product.problem) > 0)).rows()
        product.start_compiling(configs)
        jobs += [(product, config) for config in configs]
    for product, config in jobs:
        product.check(config)
