"""Attention that skips what its mask hides. It is three ops: the mask's spans and two passes."""

from tilewright.ops._framework.registry import OpSpec

version = "1"
SPEC = OpSpec(
    "attention", __name__, version, ("attention",), ".problem:Attention", ".task:ForwardTask"
)
GRADIENTS = OpSpec(
    "attention_gradients", __name__, version, (), ".problem:Gradients", ".task:GradientsTask"
)
SPANS = OpSpec("attention_spans", __name__, version, (), ".problem:MaskSpans", ".task:SpansTask")
