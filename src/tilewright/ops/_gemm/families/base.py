"""A family is one way to run a tiled product.

It answers for the cards that it runs on, its tiles, its resources, its work and its launch. A
method that takes `c` serves one config, or a table's columns. Called on a column of families, it
gives each config the answer of its own family. Families that inherit a method are asked only once,
so such a method reads what differs among them from `c.family`, and not from `self`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.model.traffic import Grid
from tilewright._core.model.work import Engine
from tilewright._core.search.space import Table
from tilewright.ops._gemm.kernels.arguments import Schedule
from tilewright.ops._gemm.outline import Outline
from tilewright.ops._gemm.problem import Matmul

if TYPE_CHECKING:  # which holds a family
    from tilewright.ops._gemm.config import Config

Configs = Table[Any]  # of Config, or of an op's own kind of it
Tile = tuple[int, int, int, int]  # block_m, block_n, block_k and warps

PROMOTION_COST = 2.2  # on the time of a step's products, in a kernel that Triton schedules
SCALE_LOAD_CLOCKS = 200  # such a kernel waits for each block's scales


class Step(NamedTuple):
    """What the work of every family starts from."""

    grid: Grid
    count: Column  # of a tile, or of a slice of one
    row_bytes: Column
    real_height: Column  # of a tile, less any rows that the problem lacks
    real_width: Column
    partials: Column  # that the program that finishes a tile reads


class Family(ABC):
    name: ClassVar[str]  # in stored results
    kernel: ClassVar[str]  # its module among each op's kernels
    engine: ClassVar[Engine]
    turns: ClassVar[int] = 1  # tiles that a program has under way at once

    def __repr__(self) -> str:
        return self.name

    def map(self, function: Callable[["Family"], Any]) -> Any:
        """Do for one family what a column does for each of its own."""
        return function(self)

    def runs_on(self, problem: Matmul, device: Device) -> bool:
        return True

    # Its configs

    @abstractmethod
    def tiles(self, outline: Outline) -> Iterator[Tile]: ...

    @abstractmethod
    def configs(self, tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        """Give each of its tiles the other knobs that are worth trying."""

    @abstractmethod
    def with_stages(self, tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        """Do only the part of that which holds however an op loads its inputs."""

    def sharing(self, whole: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        """Make its configs from another family's, whose tiles it shares out along K."""
        raise TypeError(f"{self} does not share tiles")

    @abstractmethod
    def walks(self, c: "Config", cols: Column, height: int, wide: bool) -> Column:
        """Whether to offer a tile order that goes down groups of this height."""

    def rules(self, c: "Config", problem: Matmul, device: Device) -> dict[str, Column]:
        return {
            "stages within the device's limit": (c.stages >= 2) & (c.stages <= device.max_stages),
            "only a family that shares tiles cuts K": c.split + c.tail == 1,
        }

    def sums_in_order(self, problem: Matmul) -> bool:
        """Whether it adds up all of K in order, and rounds as the others that do so."""
        return True

    def sums_in_slices(self, c: "Config", slices: int, block_k: int) -> Column:
        """Whether it adds up K as so many equal slices, in steps of this depth."""
        return False

    # Its resources

    @abstractmethod
    def programs(self, c: "Config", problem: Matmul, device: Device) -> Column: ...

    @abstractmethod
    def smem_bytes(self, c: "Config", problem: Matmul, device: Device) -> Column:
        """Estimate them. The compiler has the last word."""

    def staged_columns(self, c: "Config", problem: Matmul) -> Column:
        """Count a tile's columns that shared memory holds on their way to the output."""
        return 0

    def resident(self, c: "Config", problem: Matmul, device: Device) -> Column:
        """Count the programs that an SM holds at once."""
        return 1

    def partial_tiles(self, c: "Config", problem: Matmul, device: Device) -> Column:
        """Count the tiles of partial sums that its programs hand to each other."""
        return 0

    # Its work

    @abstractmethod
    def tile_name(self, c: "Config") -> Hashable:
        """Name one config's tile. The model errs alike on configs whose tiles have one name."""

    def slices(self, c: "Config") -> Column:
        """Count the programs among which every tile is shared out."""
        return 1

    def skipped_rows(self, c: "Config", problem: Matmul) -> Column:
        """Count the rows of a tile, past the problem's end, that it does not load."""
        return 0

    @abstractmethod
    def work(
        self, c: "Config", problem: Matmul, device: Device, step: Step, is_plain: bool
    ) -> dict[str, Column]:
        """Give the fields of `Work` that depend on how it loads, multiplies and stores."""

    # Its fp8 sums, if they leave the tensor cores after each block of K

    def warps_to_promote(self, c: "Config") -> Column:
        return c.warps

    def promotion_rules(self, c: "Config", device: Device) -> dict[str, Column]:
        """Triton holds a whole tile of each sum."""
        fits = c.block_m * c.block_n <= 64 * c.warps * device.target.warp_size
        return {"two sums fit the registers": fits}

    def promoted_clocks(self, c: "Config", math_clocks: Column, by_block: bool) -> Column:
        """Add the promotions to the clocks of a step's products."""
        return PROMOTION_COST * math_clocks + by_block * SCALE_LOAD_CLOCKS

    # Its launch

    @abstractmethod
    def arguments(self, planner: Any) -> dict[str, Any]:
        """Ask an op's planner for those of its kernel."""

    def options(self, c: "Config", device: Device) -> dict[str, int]:
        options = {"num_warps": c.warps, "num_stages": c.stages}
        if device.is_amd:
            options |= {"matrix_instr_nonkdim": c.matrix_instr_nonkdim, "kpack": c.kpack}
        return options

    def schedule(self, whole: Schedule, c: "Config", problem: Matmul, device: Device) -> Schedule:
        """Complete a schedule of whole tiles."""
        return whole
