"""The command line says this much about a workload's file."""

from dataclasses import dataclass

from tilewright._core.errors import ArgumentError


@dataclass(frozen=True)
class Options:
    """The first three hold wherever the file does not say."""

    dtype: str | None = None
    layout: str | None = None
    activation: str | None = None
    tokens: str | None = None
    tensor_parallel: int | None = None
    is_fused: bool = True
    max_tokens: int | None = None
    card: str | None = None

    def refuse_those_for_models(self) -> None:
        if self.max_tokens is not None:
            raise ArgumentError("--max-tokens is for a model's config.json")
        if self.tokens is not None or self.tensor_parallel is not None or not self.is_fused:
            raise ArgumentError("--tokens, --tp and --no-fuse are for a model's config.json")
