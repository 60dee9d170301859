import triton
import triton.language as tl


@triton.jit
def row_stats(x, sums, peaks, width, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total, peak = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * row_stride + cols * col_stride, cols < width, 0.0).to(tl.float32)
        total += values
        peak = tl.where(cols < width, tl.maximum(peak, values), peak)
    tl.store(sums + row, tl.sum(total))
    tl.store(peaks + row, tl.max(peak))
