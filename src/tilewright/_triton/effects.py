"""A compiled kernel's IR shows which of its pointers it may read and write.

Pointers that meet in an op or a loop are merged, and an op that is not known counts as both a read
and a write. So a mistake costs a copy, never the caller's data.
"""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from triton._C import libtriton
from triton.compiler import make_backend

from tilewright._core.patches import IR_EFFECTS
from tilewright._triton.jit import new_context

READERS = {
    "tt.load",
    "tt.descriptor_load",
    "tt.descriptor_gather",
    "ttg.async_copy_global_to_local",
    "ttng.async_tma_copy_global_to_local",
}
WRITERS = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
CARRIERS = {
    "arith.select",
    "tt.addptr",
    "tt.advance",
    "tt.bitcast",
    "tt.broadcast",
    "tt.expand_dims",
    "tt.make_tensor_descriptor",
    "tt.make_tensor_ptr",
    "tt.reshape",
    "tt.splat",
    "tt.trans",
    "ttg.convert_layout",
}
FROM_INTEGERS = "pointers made from integers"
REACHES_OUT = re.compile(r"tt\.print|isVolatile = true|pure = false|tt\.atomic_\w+ .*\bsys\b")


@dataclass(frozen=True)
class Access:
    reads: bool = True
    writes: bool = True
    reads_back: bool = False  # a load follows a store


@dataclass(frozen=True)
class Effects:
    arguments: tuple[Access, ...]  # for each pointer or descriptor, in order
    indirect: Access  # through addresses that the kernel was given as integers
    has_atomics: bool
    casts_pointers: bool  # to integers, so that such an address may be its own argument's


_known: dict[str, Effects | None] = {}


def effects(kernel: Any) -> Effects | None:
    """The result is None if Triton did not keep the IR, or if it cannot be read."""
    with IR_EFFECTS.guard():
        return _effects(kernel)
    return None


def is_self_contained(kernel: Any) -> bool:
    """Whether a kernel is known neither to print nor to signal or await anything that runs apart.

    Only then can it be launched again from restored memory, with nobody the wiser.
    """
    ir = kernel.asm.get("ttir", "")
    may_spin = "scf.while" in ir and "tt.atomic_" in ir
    return bool(ir) and not may_spin and not REACHES_OUT.search(ir)


def _effects(kernel: Any) -> Effects | None:
    source_hash = kernel.src.hash()
    if source_hash not in _known:
        files = {name.rpartition(".")[2]: path for name, path in kernel.metadata_group.items()}
        _known[source_hash] = None
        if path := files.get("ttir") or files.get("ttgir"):
            context = new_context(make_backend(kernel.metadata.target))
            _known[source_hash] = _Flow(libtriton.ir.parse_mlir_module(path, context)).effects()
    return _known[source_hash]


class _Flow:
    def __init__(self, module: Any) -> None:
        function = module.get_function(module.get_entry_func_name())
        self._parameters = _pointers(map(function.args, range(function.get_num_args())))
        self._links: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._steps: list[tuple[list[Hashable], Access]] = []  # in the program's order
        self._blocks: set[int] = set()
        self._has_atomics = self._casts_pointers = False
        module.walk(self._visit)

    def effects(self) -> Effects:
        *arguments, indirect = map(self._access_through, (*self._parameters, FROM_INTEGERS))
        return Effects(tuple(arguments), indirect, self._has_atomics, self._casts_pointers)

    def _access_through(self, root: Hashable) -> Access:
        pointers = self._reach([root])
        reads = writes = reads_back = False
        for operands, step in self._steps:
            if not pointers.isdisjoint(operands):
                reads_back |= writes and not step.writes
                reads, writes = reads or step.reads, writes or step.writes
        return Access(reads, writes, reads_back)

    def _visit(self, op: Any) -> None:
        name, block = op.get_name(), op.get_block()
        if block is None:
            return
        region = ("region", block.get_parent().id())
        if block.id() not in self._blocks:
            self._blocks.add(block.id())
            carried = _pointers(map(block.arg, range(block.get_num_arguments())))
            self._merge([region, *(value for value in carried if value not in self._parameters)])
        operands = _pointers(map(op.get_operand, range(op.get_num_operands())))
        results = _pointers(map(op.get_result, range(op.get_num_results())))
        if name.startswith(("scf.", "cf.")):
            regions = [("region", op.get_region(i).id()) for i in range(op.get_num_regions())]
            self._merge([*(regions or [region]), *operands, *results])
        elif name in CARRIERS:
            self._merge([*operands, *results])
        else:
            self._merge([FROM_INTEGERS, *results])
            if operands:
                self._steps.append((operands, Access(name not in WRITERS, name not in READERS)))
            self._has_atomics |= "atomic" in name or name == "tt.descriptor_reduce"
            self._casts_pointers |= name == "tt.ptr_to_int"

    def _merge(self, nodes: list[Hashable]) -> None:
        for node in nodes[1:]:
            self._links[node].add(nodes[0])
            self._links[nodes[0]].add(node)

    def _reach(self, starts: list[Hashable]) -> set[Hashable]:
        reached, frontier = set(), set(starts)
        while frontier:
            reached |= frontier
            frontier = {other for node in frontier for other in self._links[node]} - reached
        return reached


def _pointers(values: Any) -> list[Hashable]:
    kinds = ((value.id(), str(value.get_type())) for value in values)
    return [number for number, kind in kinds if "!tt.ptr" in kind or "!tt.tensordesc" in kind]
