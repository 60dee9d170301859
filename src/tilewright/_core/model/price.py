"""`Price` predicts a tiled kernel's time, for a whole space at once.

docs/performance-model.md explains how.
"""

from typing import NamedTuple

import numpy as np

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.model.constants import Constants
from tilewright._core.model.work import Engine, Work

CACHE_LINE_BYTES = 128
COPY_START_US = 3.0
L2_SHARE_FOR_OUTPUT = 0.5  # that is still waiting to be written when the kernel ends
UNPIPELINED_DEPTH = 0.8  # one stage also passes its loads through registers


class Breakdown(NamedTuple):
    """The three times overlap, so they do not add up to the kernel's."""

    compute_us: float
    load_us: float
    store_us: float
    bound: str
    fullness: float


class Price:
    """A price follows the busiest SM. Times are in clocks unless their names say otherwise.

    The full waves and the last differ in how many programs share an SM and the card, so what
    depends on that has two rows: one for each.
    """

    def __init__(self, work: Work, device: Device, constants: Constants) -> None:
        self._w, self._device, self._c = work, device, constants
        self._mhz = constants.clock_ratio * device.clock_mhz
        self._by_pointer = work.engine <= Engine.GROUP_MMA
        self._count_waves()
        self._price_sm()
        self._price_memory()
        self._price_edges()
        self.time_us = self._total_us(self._step())

    def _count_waves(self) -> None:
        w, sms = self._w, self._device.sm_count
        slots = sms * w.resident
        self._full_waves = np.ceil(w.items / slots) - 1
        last_items = w.items - self._full_waves * slots
        self._sharing = np.array([w.resident, np.ceil(last_items / sms)])
        self._running = np.array([slots, last_items * w.steps / w.last_steps])

    def _price_sm(self) -> None:
        """One step of one program takes so much of an SM, and so long with no help."""
        w, c, by_pointer = self._w, self._c, self._by_pointer
        efficiency = np.where(by_pointer, c.group_mma_efficiency, 1)
        efficiency = np.where(w.engine == Engine.WARP_MMA, c.warp_mma_efficiency, efficiency)
        self._math = w.step_math_clocks / efficiency
        self._smem = w.step_smem_bytes / c.smem_bytes_per_clock
        unread = by_pointer * np.maximum(CACHE_LINE_BYTES / w.row_bytes - 1, 0)
        self._asked_bytes = w.step_load_bytes * (1 + c.short_row_cost * unread)
        self._load = np.array([w.step_usual_fill_bytes, w.step_fill_bytes]) / c.fill_bytes_per_clock
        self._load += by_pointer * self._asked_bytes / c.pointer_bytes_per_clock
        self._busy = _blend(4, self._math, self._smem, self._load)
        self._busy += by_pointer * w.warps * c.warp_step_clocks
        fixed = np.where(w.engine == Engine.TMA, c.tma_step_clocks, c.step_clocks)
        self._issue = fixed + w.step_chain * c.chain_clocks + w.step_is_wide * c.wide_tile_clocks
        self._alone = _blend(2, self._issue, self._busy)

    def _price_memory(self) -> None:
        """L2 and DRAM take so long over one step of all the programs that are running."""
        w, c, device = self._w, self._c, self._device
        l2 = (
            w.step_l2_bytes / c.l2_bytes_per_clock
            + self._asked_bytes / c.l2_request_bytes_per_clock
        )
        self._l2 = self._running * (l2 / device.sm_count + w.step_hot_bytes / c.hot_bytes_per_clock)
        dram_bytes_per_clock = device.dram_bytes_per_us * c.dram_efficiency / self._mhz
        per_byte = self._running / (w.items * w.steps * dram_bytes_per_clock)
        self._read = per_byte * (w.wave_input_bytes * (1 + c.dram_row_bytes / w.row_bytes))
        written_bytes = np.maximum(w.output_bytes - L2_SHARE_FOR_OUTPUT * device.l2_bytes, 0)
        self._write = per_byte * written_bytes
        self._write[1] = 0
        self._cold_share = w.dram_input_bytes / w.wave_input_bytes

    def _price_edges(self) -> None:
        """These costs come before and after an item's loop."""
        w, c, by_pointer = self._w, self._c, self._by_pointer
        self._depth = np.maximum(w.stages - 1, UNPIPELINED_DEPTH)
        filling = self._depth * w.stage_bytes / (w.warps * c.prologue_bytes_per_clock)
        self._prologue = by_pointer * filling + w.peeled_steps * c.latency_clocks
        store_cost = np.where(w.stores_slowly, c.pointer_store_cost, 1)
        self._store = w.tile_bytes / c.store_bytes_per_clock * store_cost
        self._epilogue = self._store + w.tile_activations / c.activations_per_clock
        self._signal = (w.partials > 0) * np.where(by_pointer, c.split_clocks, c.stream_clocks)
        self._partial = w.partial_bytes / c.partial_bytes_per_clock
        reading = self._sharing[1] * w.partials * self._partial
        self._reduction = self._signal + reading + w.partial_rounds * c.partial_round_clocks

    def _step(self) -> Column:
        """Waves that find their input in L2 and waves that do not are priced apart."""
        c, dram = self._c, self._read + self._write
        flowing = _blend(8, self._sharing * self._busy, self._alone, self._l2)
        warm_wait = (c.latency_clocks + c.stage_hold * self._alone) / self._depth
        warm = _blend(8, flowing, warm_wait)
        cold_wait = warm_wait + c.dram_queue_clocks * np.minimum(dram / warm, 1) / self._depth
        self._wait = warm_wait + self._cold_share * (cold_wait - warm_wait)
        cold = _blend(4, _blend(8, flowing, cold_wait), dram)
        warm = _blend(4, warm, self._write)
        return warm + self._cold_share * (cold - warm)

    def _total_us(self, step: Column) -> Column:
        w, c, device = self._w, self._c, self._device
        loop = w.steps * step[0]
        restart = self._by_pointer * (c.wave_clocks + self._signal + self._prologue)
        gap, has_company = self._epilogue + restart, w.resident > 1
        # Another program, or the other warpgroup of a ping-pong, multiplies during the gap.
        own_path = has_company * w.steps * self._alone[0] + gap
        overlapped = _blend(4, loop, own_path, w.resident * self._epilogue)
        overlapped += w.hides_epilogue * c.hidden_store_cost * self._store
        full_wave = np.where(np.logical_or(has_company, w.hides_epilogue), overlapped, loop + gap)

        helping = w.tails * (w.tail_steps * step[1] + c.tail_clocks + self._partial)
        last_wave = np.maximum(w.last_steps * step[1], helping)
        last_wave *= 1 + c.tail_cost * w.tail_steps / w.steps
        ends = self._prologue + self._alone[0] + self._epilogue + self._reduction
        ends += (self._sharing[1] - 1) * self._store
        body_us = (self._full_waves * full_wave + last_wave + ends) / self._mhz

        self._start_us = np.where(self._by_pointer, c.start_us, c.start_us + c.tma_start_us)
        self._copy_us = (w.copy_bytes > 0) * COPY_START_US
        self._copy_us += w.copy_bytes * (2 / device.dram_bytes_per_us)
        return self._start_us + self._copy_us + body_us

    def breakdowns(self) -> list[Breakdown]:
        """Each part is the time that one limit would take, were it the only one."""
        w = self._w
        steps = np.array([self._full_waves * w.steps, w.last_steps])
        items_on_sm = self._full_waves * w.resident + self._sharing[1]

        def over_all_steps(clocks: Column) -> Column:
            return (steps * clocks).sum(axis=0) / self._mhz

        compute = {"tensor cores": over_all_steps(self._sharing * self._math)}
        loads = {
            "shared memory": over_all_steps(self._sharing * self._smem),
            "an SM's loads": over_all_steps(self._sharing * self._load),
            "L2": over_all_steps(self._l2),
            "DRAM": over_all_steps(self._cold_share * self._read + self._write),
            "latency": over_all_steps(self._wait),
            "repacking": self._copy_us,
        }
        stores = {
            "stores": items_on_sm * self._epilogue / self._mhz,
            "reduction": self._reduction / self._mhz,
        }
        others = {"loop overhead": over_all_steps(self._issue), "launch": self._start_us}
        limits = compute | loads | stores | others
        bounds = np.take([*limits], np.argmax(np.broadcast_arrays(*limits.values()), axis=0))
        busiest_steps = (steps * self._sharing).sum(axis=0)
        columns = (
            compute["tensor cores"],
            np.max(np.broadcast_arrays(*loads.values()), axis=0),
            stores["stores"] + stores["reduction"],
            bounds,
            np.minimum(w.items * w.steps / (self._device.sm_count * busiest_steps), 1),
        )
        return [Breakdown(*row) for row in zip(*(c.tolist() for c in columns), strict=True)]


def _blend(power: int, *limits: Column) -> Column:
    """This is a soft maximum: close limits overlap imperfectly, the more so at a low power.

    Squares and square roots take a tenth of the time of a general power.
    """
    squarings = power.bit_length() - 1
    total: Column = None
    for limit in limits:
        for _ in range(squarings):
            limit = limit * limit
        total = limit if total is None else total + limit
    for _ in range(squarings):
        total = np.sqrt(total)
    return total


def roofline_us(flops: float, dram_bytes: float, precision: str, device: Device) -> float:
    return max(flops / device.peak_flops_per_us(precision), dram_bytes / device.dram_bytes_per_us)
