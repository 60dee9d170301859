"""Element types are named as Triton names them."""

ITEM_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8e4nv": 1, "fp8e5": 1}
ITEM_BYTES |= {"i32": 4, "i16": 2, "i8": 1, "i1": 1}
