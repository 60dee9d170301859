"""The model's constants. docs/model.md says how they were fitted."""

from dataclasses import dataclass, fields, replace


@dataclass(frozen=True)
class Constants:
    """Clocks are an SM's, and a rate in bytes a clock is for one SM. The defaults are an H100's."""

    origin: str = "fitted to an H100"

    # The card
    start_us: float = 4.92  # of an empty kernel, between two events
    tma_start_us: float = 1.06  # more, to fetch descriptors and set up barriers
    clock_ratio: float = 1.29  # of the clock in a short kernel to Device.clock_mhz
    throttle: float = 0.105  # of that, lost in a long kernel that keeps the tensor cores full
    dram_efficiency: float = 1.23  # over Device.dram_bytes_per_us, for endless rows
    dram_row_bytes: float = 20.7  # what starting a row costs
    dram_write_cost: float = 0.654  # of a byte written, in bytes read
    dram_latency_clocks: float = 153  # beyond L2's
    dram_queueing: float = 4.57  # that many more of those, when DRAM is saturated
    l2_latency_clocks: float = 779
    l2_bytes_per_clock: float = 34.8  # of what a group of SMs asks for, less its repeats
    l2_request_bytes_per_clock: float = 109  # repeats included
    hot_bytes_per_clock: float = 715  # for the whole card, from one line

    # The main loop
    warp_mma_efficiency: float = 0.306  # shares of the peak; kernels fed by TMA reach it
    group_mma_efficiency: float = 0.961
    smem_bytes_per_clock: float = 118
    pointer_bytes_per_clock: float = 77.5
    short_row_cost: float = 0.732  # of the part of a cache line that a pointer load leaves unread
    fill_bytes_per_clock: float = 25.4  # zeros that TMA writes past an edge
    step_clocks: float = 206  # barriers and addresses
    tma_step_clocks: float = 350  # the same, if the multiplying warps also issue TMA
    warp_step_clocks: float = 6.25  # each warp's share of a pointer kernel's barriers
    chain_clocks: float = 40.2  # from one warp MMA to the next that needs its result
    wide_tile_clocks: float = 687  # that a step of a pointer kernel's 8 warps by 256 columns loses
    stage_hold: float = 1.3  # steps for which a stage is being read, and cannot be refilled

    # Around the loop
    wave_clocks: float = 3870  # from a program's end to its successor's first step
    prologue_bytes_per_clock: float = 22.5  # that a warp asks for as it fills the pipeline
    tma_prologue_bytes_per_clock: float = 141
    store_bytes_per_clock: float = 51.1
    pointer_store_cost: float = 1.22
    activations_per_clock: float = 7.53

    # Sharing a tile out along K
    split_clocks: float = 2460  # a fence, and the counter that finds the last slice
    stream_clocks: float = 1680  # a fence and a flag
    partial_bytes_per_clock: float = 39.4
    partial_round_clocks: float = 829
    tail_clocks: float = 2850  # for a helper to hand one tail over and start the next
    tail_cost: float = 0.233  # of a step that is out of time with the other programs' loads

    @property
    def doubt(self) -> float:
        """How much more than on a fitted card the model is taken to err."""
        return 2.0 if self.origin == DATA_SHEET.origin else 1.0


TUNABLE = tuple(field.name for field in fields(Constants)[1:])
# When several cards are fitted together, each has its own of these and they share the rest.
PER_CARD = (
    *("start_us", "tma_start_us", "clock_ratio"),
    *("dram_efficiency", "dram_latency_clocks", "l2_bytes_per_clock"),
)

H100 = Constants()
H200 = replace(
    H100,
    origin="fitted to an H200",
    start_us=4.12,
    tma_start_us=1.41,
    clock_ratio=1.31,
    dram_efficiency=1.2,
    dram_latency_clocks=161,
    l2_bytes_per_clock=54.1,
)
DATA_SHEET = replace(H100, origin="data sheet, not measured", clock_ratio=1.0, dram_efficiency=1.0)
