"""What each of the fused product's kernels can do, beyond what its family does."""

from tilewright._core.columns import Column, least
from tilewright._core.device import Device
from tilewright.ops._fused.problem import BIASES, Fused
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import ByKernel
from tilewright.ops._gemm.families.by_kernel import Rules
from tilewright.ops._gemm.families.pointer import MIN_ASYNC_BYTES

MAX_NORM_ROWS = 64  # of a tile with the norm in its main loop
MIN_CHUNK = 16  # columns that the Hopper kernel stores at a time


class OnPointer:
    def rules(self, c: Config, problem: Fused, dense: Rules) -> Rules:
        """Amend the dense product's rules."""
        return dense

    def is_worth_trying(self, c: Config) -> Column:
        return True

    def stages_beside_inbox(self, c: Config, problem: Fused, device: Device) -> Column:
        """Count the stages that fit, if its epilogue also loads tiles."""
        return c.stages

    def rotates_in_epilogue(self, c: Config, problem: Fused) -> Column:
        return False

    def normalises_in_loop(self, c: Config, problem: Fused, device: Device) -> Column:
        """The input times the norm's weight is not yet normalised, and so could overflow fp16."""
        threads, k = c.warps * device.target.warp_size, problem.product.k
        is_pipelined = c.block_k * problem.a.item_bytes >= MIN_ASYNC_BYTES * threads
        suits = (c.block_m <= MAX_NORM_ROWS) & (is_pipelined | (c.block_k >= k))
        return suits & (problem.a.dtype != "fp16")


class OnHopper(OnPointer):
    def rules(self, c: Config, problem: Fused, dense: Rules) -> Rules:
        found = dense | {"TMA can reach every operand": _suits_tma(problem)}
        if problem.batch_invariant and problem.operands.keys() & BIASES:  # it adds them first
            found["batch invariance"] = False
        if problem.fusion.is_paired:
            halves = (c.block_n & (c.block_n - 1) == 0) & (c.block_n >= 2 * MIN_CHUNK)
            found["the tile has two equal halves"] = halves
        return found

    def is_worth_trying(self, c: Config) -> Column:
        """Timed briefly, 256x128 ties with 128x256. At the power limit it loses 3 to 5%."""
        return (c.block_m <= 128) | (c.group_rows <= 64)

    def stages_beside_inbox(self, c: Config, problem: Fused, device: Device) -> Column:
        product = problem.product
        inbox_bytes = len(problem.kept) * c.groups * c.group_rows * c.chunk(product) * 2
        spare_bytes = device.smem_bytes - inbox_bytes - c.smem_bytes(product, device)
        return least(c.stages, c.most_stages(spare_bytes, product, device))

    def rotates_in_epilogue(self, c: Config, problem: Fused) -> Column:
        """A tile must hold whole heads, and a chunk only columns that are turned alike."""
        has_heads = (c.block_n % problem.head_size == 0) & (problem.rotary_run % MIN_CHUNK == 0)
        norms = {norm and norm.dtype for norm in (problem.head_norm0, problem.head_norm1)}
        return has_heads & (len(norms) == 1)

    def normalises_in_loop(self, c: Config, problem: Fused, device: Device) -> Column:
        return False


def _suits_tma(problem: Fused) -> bool:
    along_k = all(weight.transposed.has_aligned_rows for weight in problem.weights)
    along_n = all(weight.has_aligned_rows for weight in problem.weights)
    stores = all(out.has_whole_vectors for out in problem.outputs)
    loads = (along_k or along_n) and all(kept.has_aligned_rows for kept in problem.kept.values())
    return problem.a.item_bytes == 2 and loads and stores


KERNELS = ByKernel(OnPointer(), hopper=OnHopper())
