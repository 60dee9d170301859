"""The model sees quantised weights as a dense product with smaller loads and more sums."""

from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright.ops._gemm.work import describe_work
from tilewright.ops._mixed.config import MixedConfig
from tilewright.ops._mixed.families import KERNELS
from tilewright.ops._mixed.problem import Mixed


def describe(c: MixedConfig, problem: Mixed, device: Device) -> Work:
    swapped = problem.swapped
    work = describe_work(c, swapped, device)
    share = c.stage_bytes(swapped) / work.stage_bytes
    saved_bytes = swapped.dram_bytes - problem.dram_bytes
    # The weights are nearly all that L2 loses, and are read again only if the inputs are many.
    read_share = 1 - saved_bytes / (swapped.dram_bytes - problem.out.distinct_bytes)
    is_k_major = problem.b.strides[1] == 1
    return work._replace(
        step_math_clocks=KERNELS.of(c).step_clocks(c, work.step_math_clocks),
        step_smem_bytes=work.step_smem_bytes * share,
        stage_bytes=work.stage_bytes * share,
        step_load_bytes=work.step_load_bytes * share,
        step_l2_bytes=work.step_l2_bytes * read_share,
        row_bytes=(c.block_k if is_k_major else c.block_m) * float(problem.b.item_bytes),
        stores_slowly=True,
        wave_input_bytes=work.wave_input_bytes * read_share,
        dram_input_bytes=work.dram_input_bytes * read_share,
    )
