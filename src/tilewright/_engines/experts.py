"""`Experts` are one rank's share of a model's mixture of experts."""

from dataclasses import dataclass

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
# The scales of fp8 weights are one an expert, one a row, or one a block.
DTYPES = ("bf16", "fp16", "fp8", "fp8_channel", "fp8_block")
MAX_TRIALS = {"quick": 16, "default": 48, "exhaustive": None}  # tiles a batch size, by effort
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


@dataclass(frozen=True)
class Experts:
    engine: str
    count: int
    total: int  # on all ranks
    chosen: int  # for each token
    hidden: int
    up_width: int  # with the gate's, if there is one
    width: int
    dtype: str
    block: tuple[int, int] | None = None  # the rows and columns that share a scale
    shared: int = 0  # the last so many of this rank's, which every token chooses

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("fp8")

    def __str__(self) -> str:
        return f"{self.count} experts of {self.hidden} x {self.width}, {self.dtype}"


@dataclass(frozen=True)
class Batch:
    """A workload's item: the experts, at one batch size."""

    experts: Experts
    tokens: int
    max_trials: int | None
    op = "moe"
    label = ""

    @property
    def shape(self) -> str:
        return f"batch size {self.tokens}"
