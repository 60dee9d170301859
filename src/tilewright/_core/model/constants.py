"""These are the model's constants. docs/performance-model.md says how they were fitted."""

from dataclasses import dataclass, fields, replace


@dataclass(frozen=True)
class Constants:
    """Clocks are an SM's, and a rate in bytes a clock is for one SM. The defaults are an H100's."""

    origin: str = "fitted to an H100"

    # The card
    start_us: float = 4.59  # of an empty kernel, between two events
    tma_start_us: float = 1.26  # more, to fetch descriptors and set up barriers
    clock_ratio: float = 1.25  # of the boost clock to Device.clock_mhz
    dram_efficiency: float = 1.15  # over Device.dram_bytes_per_us, for endless rows
    dram_row_bytes: float = 16.1  # what starting a row costs
    latency_clocks: float = 950  # from asking for a stage to having all of it
    dram_queue_clocks: float = 621  # more, when DRAM is saturated
    l2_bytes_per_clock: float = 36.2  # of what a group of SMs asks for, less its repeats
    l2_request_bytes_per_clock: float = 96.6  # repeats included
    hot_bytes_per_clock: float = 762  # for the whole card, from one line

    # The main loop
    warp_mma_efficiency: float = 0.317  # shares of the peak; kernels fed by TMA reach it
    group_mma_efficiency: float = 0.955
    smem_bytes_per_clock: float = 120
    pointer_bytes_per_clock: float = 73.7
    short_row_cost: float = 0.652  # of the part of a cache line that a pointer load leaves unread
    fill_bytes_per_clock: float = 23.1  # zeros that TMA writes past an edge
    step_clocks: float = 199  # barriers and addresses
    tma_step_clocks: float = 322  # the same, if the multiplying warps also issue TMA
    warp_step_clocks: float = 5.83  # each warp's share of a pointer kernel's barriers
    chain_clocks: float = 40.4  # from one warp MMA to the next that needs its result
    wide_tile_clocks: float = 676  # that a step of a pointer kernel's 8 warps by 256 columns loses
    stage_hold: float = 1.31  # steps for which a stage is being read, and cannot be refilled

    # Around the loop
    wave_clocks: float = 4410  # from a program's end to its successor's first step
    prologue_bytes_per_clock: float = 34.4  # that a warp asks for as it fills the pipeline
    store_bytes_per_clock: float = 27.2
    pointer_store_cost: float = 1.28
    hidden_store_cost: float = 0.177  # of a store, that a ping-pong's other warpgroup still feels
    activations_per_clock: float = 7.52

    # Sharing a tile out along K
    split_clocks: float = 2510  # a fence, and the counter that finds the last slice
    stream_clocks: float = 1380  # a fence and a flag
    partial_bytes_per_clock: float = 41.4
    partial_round_clocks: float = 797
    tail_clocks: float = 3380  # for a helper to hand one tail over and start the next
    tail_cost: float = 0.0977  # of a step that is out of time with the other programs' loads

    @property
    def uncertainty(self) -> float:
        """The model is taken to err this many times as much as on a fitted card."""
        return (
            2.0 if self.origin in (DATA_SHEET.origin, FROM_DRIVER.origin, GUESSED.origin) else 1.0
        )


TUNABLE = tuple(field.name for field in fields(Constants)[1:])
# When several cards are fitted together, each has its own of these and they share the rest.
PER_CARD = (
    *("start_us", "tma_start_us", "clock_ratio"),
    *("dram_efficiency", "dram_queue_clocks", "l2_bytes_per_clock"),
)

H100 = Constants()
H200 = replace(
    H100,
    origin="fitted to an H200",
    start_us=4.28,
    tma_start_us=1.32,
    dram_efficiency=1.18,
    dram_queue_clocks=750,
    l2_bytes_per_clock=67.5,
)
DATA_SHEET = replace(H100, origin="data sheet, not measured", clock_ratio=1.0, dram_efficiency=1.0)
FROM_DRIVER = replace(DATA_SHEET, origin="the driver's clock and bandwidth, not measured")
GUESSED = replace(DATA_SHEET, origin="a guess from the nearest built-in card, not measured")
