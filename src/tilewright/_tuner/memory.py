"""Guards the caller's memory during a search: saves what a trial will write, and puts it back.

Each candidate first runs under the guard, and reports each write before it makes it. It is then
timed with no guard, as it writes the same places again.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tilewright._core.log import warn_once
from tilewright._core.trial import CandidateError
from tilewright._gpu.capacity import GIB, free_bytes
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.snapshot import Region, Snapshot, is_alive, is_small_part, synchronize
from tilewright._torch.tensors import keeping_versions

if TYPE_CHECKING:  # which imports Triton, and an op's search must not
    from tilewright._tuner.launch import KernelLaunch


POISON = 0x7B  # large but finite in every float type
LARGE_BYTES = 8 * GIB
# Of a storage, to find the writes outside a view: the saved one, one to launch on, and a mask.
COPIES_TO_PROBE = 3

GuardedRun = Callable[["Memory"], Any]
BeforeLaunch = Callable[["KernelLaunch"], None]
Send = Callable[["KernelLaunch"], Any]


@dataclass(frozen=True, eq=False)
class Output:
    """A tensor of the caller's that some candidate writes."""

    name: str
    tensor: Tensor
    region: Region
    is_certain: bool  # or else a kernel whose IR is unknown was only given it


class Outcome(NamedTuple):
    """What a guarded run left. The tensors hold it only until the next run."""

    returned: Any
    outputs: list[Output]  # of every run so far, as one that skips an output must be caught


class Memory:
    """The guard. As a context manager, it leaves the caller's memory as it found it."""

    def __init__(self, where: torch.device, subject: str) -> None:
        self.where, self._subject = where, subject
        self._snapshot = Snapshot(where)
        self._exits = ExitStack()
        self._restorers: list[Callable[[], None]] = []
        self._poisoned: list[Region] = []
        self._declared: set[int] = set()  # storages, by their addresses, as below
        self._allocated_earlier: set[int] = set()
        self._only_read: set[int] = set()  # by some whole run, as its kernels' IR shows
        self._read_back: set[int] = set()  # by some kernel that has written there
        self._outputs: dict[Hashable, Output] = {}
        self._versioned: set[Hashable] = set()
        self._run = _Run()
        # An output is compared once so many runs have written it. See `function.calls`.
        self.runs_to_count = 1
        self.runs_that_wrote: Counter[Output] = Counter()
        self.dtypes: set[torch.dtype] = set()  # that kernels have been given
        self.has_atomics = False
        self.zeroed: list[Region] = []  # by `reset_to_zero`, so a kernel may leave parts unwritten

    def __enter__(self) -> "Memory":
        synchronize(self.where)  # so that no candidate is blamed for the caller's own fault
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exits:
            self._poisoned = []
            if is_alive(self.where):
                self.reset()
        vars(self).clear()  # the copies go now, and not when the garbage collector next runs

    # What a tunable says before its runs.

    def declare(self, tensors: Iterable[Tensor], is_read: bool) -> list[Region]:
        """Save tensors that a run may write unseen, as a hook or NumPy does."""
        regions = []
        for tensor in tensors:
            self.keep_version(tensor)
            regions.append(self._save(tensor))
            regions[-1].is_read |= is_read
            if is_read:
                self._declared.add(address_of(tensor))
        return regions

    def on_reset(self, restore: Callable[[], None]) -> None:
        """Have state other than tensors' contents put back before every run, and at the end."""
        self._restorers.append(restore)

    def hold(self, context: AbstractContextManager[Any]) -> None:
        """Stay inside a context for as long as the guard lasts."""
        self._exits.enter_context(context)

    # What a run says as it goes.

    def launch(self, launch: "KernelLaunch") -> Any:
        """Make a launch, after saving all that it may write."""
        try:
            regions = self._save_for(launch)
            if self._run.before_launch:
                self._run.before_launch(launch)
        except (CandidateError, CannotRestoreError) as error:
            self._run.interruption = error  # which the run's own `except` must not hide
            raise
        partly_given = {region for region in regions if region.has_surroundings}
        if self._run.probes and partly_given:
            return self._launch_on_copies(launch, partly_given)
        return self._run.send(launch) if self._run.send else launch.run()

    def will_write(self, tensor: Tensor, name: str, is_certain: bool = True) -> Region | None:
        """Save a tensor, unless the run has allocated it itself."""
        if address_of(tensor) in self._run.allocated:
            return None
        region = self._save(tensor)
        if address_of(tensor) not in self._allocated_earlier:
            output = Output(name, region.view(tensor, region.live), region, is_certain)
            self._run.written.add(self._outputs.setdefault(_place(tensor), output))
        return region

    def keep_version(self, tensor: Tensor) -> None:
        """Have autograd take a tensor for unchanged afterwards, though an operator writes it."""
        if address_of(tensor) not in self._run.allocated and _place(tensor) not in self._versioned:
            self._versioned.add(_place(tensor))
            self.hold(keeping_versions([tensor]))

    def will_read(self, tensor: Tensor) -> None:
        self._run.read.add(address_of(tensor))

    def has_allocated(self, tensor: Tensor) -> None:
        """Note that a tensor is the run's own, and stays as the run leaves it."""
        self._run.allocated.add(address_of(tensor))

    # What the bench and the checker ask for.

    def run(
        self,
        work: GuardedRun,
        probes: bool = False,
        before_launch: BeforeLaunch | None = None,
        send: Send | None = None,
    ) -> Outcome:
        """Run a candidate from the starting memory.

        Its first run `probes` for writes beside the tensors that its kernels are given. `send`
        makes each launch, once its outputs are saved.
        """
        self._run = _Run(probes, before_launch, send)
        self.reset()
        try:
            returned = work(self)
            synchronize(self.where)
            written = {address_of(output.tensor) for output in self._run.written}
            self._only_read |= self._run.inputs - written
        finally:
            self._end_run()
        return Outcome(returned, self.outputs)

    def start_again(self) -> None:
        """Go back to the starting memory in the middle of a run, which then counts as two."""
        self._end_run()
        self._run = _Run(self._run.probes, self._run.before_launch, self._run.send)
        self.reset()

    @property
    def outputs(self) -> list[Output]:
        counts = self.runs_that_wrote
        return [output for output in self._outputs.values() if counts[output] >= self.runs_to_count]

    @property
    def written_now(self) -> set[Output]:
        return self._run.written

    def reused_inputs(self) -> set[Output]:
        """Find the inputs that only some candidates use as scratch space.

        Those store to it and load from it again, and another has no store to it in its code.
        """
        storages = self._only_read & self._read_back
        return {output for output in self.outputs if address_of(output.tensor) in storages}

    def keep(self, output: Output, value: Tensor) -> None:
        """Make a value the one that an output starts from, and is left with."""
        output.region.view(output.tensor, output.region.saved).copy_(value)

    def reset(self) -> None:
        """Return to the state that every candidate starts from."""
        self._snapshot.restore()
        for restore in self._restorers:
            restore()
        for region in self._poisoned:
            region.fill(POISON)

    def reset_for_timing(self) -> None:
        """Put back only what could change the next run's work."""
        self._snapshot.restore(region for region in self._snapshot.regions if region.is_read)
        for restore in self._restorers:
            restore()

    def restore(self, regions: Iterable[Region]) -> None:
        self._snapshot.restore(regions)

    def poison_unchanged(self) -> bool:
        """Fill the outputs that a run left as they were, and say whether there are any.

        A recycled buffer may hold the right answer already, and hide what a candidate skips.
        """
        regions = dict.fromkeys(output.region for output in self.outputs)
        self._poisoned = [r for r in regions if not r.is_read and r.is_unchanged()]
        return bool(self._poisoned)

    def poison_outputs(self, but: Collection[Region] = ()) -> None:
        """Fill every output that no kernel reads, before each run from now on."""
        regions = dict.fromkeys(o.region for o in self.outputs if o.region not in but)
        self._poisoned = [region for region in regions if not region.is_read]

    def start_of(self, tensor: Tensor) -> Tensor:
        """Give what a tensor's place held when the run began."""
        region = self._snapshot.region_of(tensor)
        if region is None or region in self._poisoned:
            return _poison_like(tensor)
        return region.view(tensor, region.saved)

    def _end_run(self) -> None:
        run = self._run
        self.runs_that_wrote.update(run.written)
        run.written = set()
        self._allocated_earlier |= run.allocated
        for region in self._snapshot.regions:
            region.is_read |= address_of(region.live) in run.read
        if run.interruption:
            raise run.interruption

    def _save(self, tensor: Tensor, whole_storage: bool = False) -> Region:
        if tensor.nbytes > LARGE_BYTES:
            warn_once(
                f"tuning {self._subject} saves a copy of a tensor of over {LARGE_BYTES // GIB} GiB "
                "that it writes to. To avoid that, call it first on a small tensor with the same "
                "key, or set the mode to predict"
            )
        return self._snapshot.watch(tensor, whole_storage)

    def _save_for(self, launch: "KernelLaunch") -> list[Region]:
        for _, tensor, access in launch.tensors:
            self.dtypes.add(tensor.dtype)
            if access.reads:
                self.will_read(tensor)
            if access.reads and not access.writes:
                self._run.inputs.add(address_of(tensor))
            if access.reads_back:
                self._read_back.add(address_of(tensor))
        regions = []
        for name, tensor, access in launch.tensors:
            if access.writes:
                self._save_large_storage(name, tensor)
                regions.append(self.will_write(tensor, name, launch.effects is not None))
        self.has_atomics |= bool(launch.effects and launch.effects.has_atomics)
        for block in launch.behind_addresses(self.where):
            if address_of(block) not in self._run.allocated:
                self._save(block).is_read |= not launch.effects or launch.effects.indirect.reads
        return [region for region in regions if region]

    def _save_large_storage(self, name: str, tensor: Tensor) -> None:
        """Save all of a large storage that a kernel updates in place, given a small view of it.

        The kernel gets an address, so it may add to memory beside the view, once for every trial.
        A store there does no such harm, as the caller's own launch makes it too.
        """
        address = address_of(tensor)
        is_safe = address in self._declared or address in self._run.allocated
        if is_safe or address not in self._run.read or not is_small_part(tensor):
            return
        if not self._snapshot.has_storage_of(tensor):
            needed = COPIES_TO_PROBE * tensor.untyped_storage().nbytes()
            if free_bytes(tensor.device, needed) < needed:
                raise CannotRestoreError(
                    f"it updates `{name}`, a part of a storage that is too large to copy. If it "
                    "writes only inside that part, name it in restore_value, or in tune's mutates"
                )
        self._save(tensor, whole_storage=True)

    def _launch_on_copies(self, launch: "KernelLaunch", regions: set[Region]) -> Any:
        """Launch on private copies, where a write beside a view cannot be another thread's."""
        copies = {address_of(region.live): (region, region.private_copy()) for region in regions}

        def moved(tensor: Tensor) -> Tensor:
            if address_of(tensor) not in copies:
                return tensor
            region, copy = copies[address_of(tensor)]
            return region.view(tensor, copy)

        result = launch.run_on(moved)
        synchronize(self.where)
        for region, copy in copies.values():
            region.take_writes_from(copy)
        return result


class _Run:
    """What is known of the run in progress. Storages go by their addresses."""

    def __init__(
        self,
        probes: bool = False,
        before_launch: BeforeLaunch | None = None,
        send: Send | None = None,
    ) -> None:
        self.probes, self.before_launch, self.send = probes, before_launch, send
        self.allocated: set[int] = set()
        self.read: set[int] = set()
        self.inputs: set[int] = set()  # that a kernel's IR shows it to read and not write
        self.written: set[Output] = set()
        self.interruption: Exception | None = None


def address_of(tensor: Tensor) -> int:
    """Give the address of a tensor's storage."""
    return tensor.untyped_storage().data_ptr()


def _place(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _poison_like(tensor: Tensor) -> Tensor:
    element = torch.full((16,), POISON, dtype=torch.uint8, device="cpu").view(tensor.dtype)[0]
    return element.to(tensor.device).expand(tensor.shape)
