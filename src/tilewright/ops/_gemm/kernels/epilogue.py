"""Runs an epilogue's steps, which `steps.py` describes. Gluon kernels call these too."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Sizes
from tilewright.ops._gemm.kernels.steps import (
    Activate,
    Chunk,
    Epilogue,
    Gate,
    LinearCombination,
    Pair,
    Scale,
    Tile,
)
from tilewright.ops._gemm.kernels.tiles import load_addend


@triton.constexpr_function
def has(hooks: str, name: str) -> bool:
    return name in hooks.split()


@triton.jit
def finish(
    acc: tl.tensor,
    epilogue: Epilogue,
    sizes: Sizes,
    batch: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    """Take one tile of sums to one tile of the output."""
    if epilogue.count > 0:
        acc = finish_values((acc,), epilogue, Tile(sizes.m, sizes.n, batch, 0), rows, cols)[0]
    return acc.to(epilogue.dtype)


@triton.jit
def finish_values(
    values: tl.tuple, epilogue: Epilogue, tile: Tile, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    """Run all the steps on a tile that is one chunk, and round. `cols` are the results'."""
    held = ()
    for _ in tl.static_range(epilogue.count):
        held += (0,)
    chunks = run_on_tile((values,), held, epilogue, tile)
    values, _ = run_on_chunk(
        chunks[0], held, epilogue, tile, Chunk(rows, cols, tile.left, 0, 1, epilogue.dtype)
    )
    rounded = ()
    for index in tl.static_range(len(values)):
        rounded += (values[index].to(epilogue.dtype),)
    return rounded


@triton.jit
def run_on_tile(chunks: tl.tuple, held: tl.tuple, epilogue: Epilogue, tile: Tile) -> tl.tuple:
    for index in tl.static_range(epilogue.count):
        if has(epilogue.hooks[index], "on_tile"):
            chunks = epilogue.steps[index].on_tile(epilogue.steps[index], held[index], chunks, tile)
    return chunks


@triton.jit
def run_on_chunk(
    values: tl.tuple, held: tl.tuple, epilogue: Epilogue, tile: Tile, chunk: Chunk
) -> tl.tuple:
    """Give the last step's values, and what each step holds for the next chunk."""
    carried = ()
    for index in tl.static_range(epilogue.count):
        own = held[index]
        if has(epilogue.hooks[index], "on_chunk"):
            values = epilogue.steps[index].on_chunk(epilogue.steps[index], own, values, tile, chunk)
        if has(epilogue.hooks[index], "fold"):
            own = epilogue.steps[index].fold(epilogue.steps[index], own, values, tile, chunk)
        carried += (own,)
    return values, carried


@triton.jit
def linear_combination(
    step: LinearCombination, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    results = ()
    for index in tl.static_range(len(values)):
        acc = values[index]
        if step.alpha is not None:
            acc *= step.alpha
        if step.addend.ptr is not None:
            addend = load_addend(step.addend, tile, tile.batch + index, chunk.rows, chunk.cols)
            if step.beta is not None:
                addend *= step.beta
            acc += addend
        results += (acc,)
    return results


@triton.jit
def scale(step: Scale, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk) -> tl.tuple:
    results = ()
    for index in tl.static_range(len(values)):
        factor = load_addend(step.factor, tile, tile.batch + index, chunk.rows, chunk.cols)
        results += (values[index] * factor,)
    return results


@triton.jit
def activate(
    step: Activate, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    return (step.function(values[0], chunk.dtype),)


@triton.jit
def pair(step: Pair, held: tl.tensor, chunks: tl.tuple, tile: Tile) -> tl.tuple:
    if len(chunks) == 1:
        acc = chunks[0][0]
        gate, up = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
        return ((gate, up),)
    else:
        pairs = ()
        for index in tl.static_range(len(chunks) // 2):
            pairs += (chunks[index] + chunks[len(chunks) // 2 + index],)
        return pairs


@triton.jit
def gate(step: Gate, held: tl.tensor, sums: tl.tuple, tile: Tile, chunk: Chunk) -> tl.tuple:
    values = (step.activation(sums[0], chunk.dtype) * sums[1],)
    if step.keeps_sums:
        values += sums
    return values


@triton.jit
def identity(x: tl.tensor, OUT_TYPE: tl.constexpr) -> tl.tensor:
    return x
