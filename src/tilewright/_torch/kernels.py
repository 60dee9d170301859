"""PyTorch's fastest calls for these products are private. They race our kernels."""

from typing import Any

import torch

aten: Any = torch.ops.aten

addmm_activation = torch._addmm_activation  # cuBLASLt's fused bias and activation
scaled_mm, int_mm, grouped_mm = torch._scaled_mm, torch._int_mm, torch._grouped_mm
pack_int4, int4_mm = torch._convert_weight_to_int4pack, torch._weight_int4pack_mm

# A graph holds them, and some reshapes, under these names.
SCALED_MM, SCALED_MM_V2 = aten._scaled_mm.default, aten._scaled_mm_v2.default
INT_MM, GROUPED_MM = aten._int_mm.default, aten._grouped_mm.default
UNSAFE_VIEW = aten._unsafe_view.default
MASKED_SUM = aten._unsafe_masked_index_put_accumulate.default  # a newer embedding's gradient
