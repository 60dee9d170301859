"""The backend sends attention with a mask to our op, and analyses each mask once."""

import pytest
import torch
import transformers
from attention_cases import assert_right, exact, inputs, mask_of, with_gradients
from backend_passes import compiled, generating_triton
from helpers import WHERE
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

import tilewright
from tilewright import ops

pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("new_compiler", "ours")]

HALF = torch.half
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 32}
TINY |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


def calls(graph):
    """Counts the analyses, and the forward and backward passes."""
    names = ("_mask_spans", "_attention", "_attention_gradients")
    return [graph.count(f"tilewright.{name}.default(") for name in names]


def tiny(kind, **fields):
    config = getattr(transformers, f"{kind}Config")(**TINY, **fields)
    return transformers.AutoModel.from_config(config).to(WHERE)


@pytest.mark.parametrize(
    ("kind", "fields", "masks"),
    [
        ("Llama", {"num_key_value_heads": 1}, 1),
        (
            "Gemma3Text",
            {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4} | WINDOWS,
            2,
        ),
        ("ModernBert", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}, 2),
    ],
)
@torch.no_grad()
def test_an_unmodified_model_on_a_padded_batch(kind, fields, masks):
    model, words = tiny(kind, **fields).eval(), torch.randint(32, (2, 9), device=WHERE)
    given = (torch.arange(9, device=WHERE) < torch.tensor([[9], [5]], device=WHERE)).long()
    expected = model(words, attention_mask=given).last_hidden_state
    function, graphs = compiled(model.half(), fullgraph=True)
    found = function(words, attention_mask=given).last_hidden_state
    assert calls(graphs[0]) == [masks, 3, 0] and "scaled_dot_product" not in graphs[0]
    assert ("place = 1" in graphs[0]) == (masks == 2)
    assert (found - expected)[given.bool()].norm() < 3e-3 * expected.norm()


def two_layers(q, k, v, mask, attend=attend):
    first = attend(q, k, v, mask[..., : k.shape[2]])
    return first + attend(2 * q, k, v, mask[..., : k.shape[2]])


def checkpointed(q, k, v, mask):
    return two_layers(q, k, v, mask, lambda *given: checkpoint(attend, *given, use_reentrant=False))


def by_name(q, k, v, mask):
    return two_layers(q, k, v, mask, ops.attention)


def expected_of_two_layers(tensors, mask):
    return with_gradients(two_layers, [each.double() for each in tensors], mask)


@pytest.mark.parametrize("function", [two_layers, checkpointed, by_name])
def test_a_training_step_of_any_length_and_mask_has_one_graph(function):
    function, graphs = compiled(function, fullgraph=True, dynamic=True)
    for length, kind in ((9, "right"), (21, "window"), (12, "packed")):
        tensors = inputs(3, 2, 2, length, length, 16, HALF)
        mask = mask_of(kind, 3, 2, length, length).expand(3, 1, -1, -1).clone()
        mask[..., 0] = True
        assert_right(with_gradients(function, tensors, mask), expected_of_two_layers(tensors, mask))
    forward, backward = map(calls, graphs)
    assert forward[1] == backward[2] == 2
    assert forward[0] + backward[0] == 2  # by rows, and by columns


@pytest.mark.parametrize("dynamic", [False, True])
def test_generated_code_runs_it(dynamic):
    tensors, mask = inputs(3, 2, 2, 9, 9, 16, HALF, by_token=True), mask_of("causal", 3, 2, 9, 9)
    expected = expected_of_two_layers(tensors, mask)
    with generating_triton():
        function = torch.compile(two_layers, backend="tilewright", fullgraph=True, dynamic=dynamic)
        assert_right(with_gradients(function, tensors, mask), expected)
        with torch.no_grad():
            assert_right([function(*tensors[:3], mask)], expected[:1])


@pytest.mark.parametrize("through", [lambda mask: mask, lambda mask: mask.data])
@torch.no_grad()
def test_a_mask_that_is_edited_between_two_layers(through):
    def function(q, k, v, mask):
        first = attend(q, k, v, mask)
        through(mask)[:, 1:4] = False
        return first + attend(q, k, v, mask)

    *tensors, _ = inputs(1, 2, 2, 9, 9, 16, HALF)
    expected = function(*(each.double() for each in tensors), mask_of("causal", 1, 2, 9, 9))
    function, graphs = compiled(function, fullgraph=True)
    assert_right([function(*tensors, mask_of("causal", 1, 2, 9, 9))], [expected])
    assert calls(graphs[0]) == [2, 2, 0]


def test_under_autocast():
    def function(q, k, v, mask):
        with torch.autocast(WHERE.type, HALF):
            return attend(q.float(), k.float(), v, mask)

    tensors, mask = inputs(1, 2, 2, 9, 9, 16, HALF), mask_of("window", 1, 2, 9, 9)
    function, graphs = compiled(function, fullgraph=True)
    assert_right(with_gradients(function, tensors, mask), exact(tensors, mask))
    assert calls(graphs[0])[1] == 1


def test_the_result_keeps_the_layout_that_pytorch_gave_it():
    """The unfused form gives a contiguous result, whatever the queries' layout."""

    def function(q, k, v, mask):
        return attend(q, k, v, mask).view(2, -1)

    *tensors, grad = inputs(1, 2, 2, 9, 9, 16, HALF, by_token=True, value_width=8)
    mask = mask_of("window", 1, 2, 9, 9)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        function, graphs = compiled(function, fullgraph=True)
        found = function(*tensors, mask)
    assert_right([found], [exact([*tensors, grad], mask)[0].reshape(2, -1)])
    assert calls(graphs[0]) == [1, 1, 0]


@pytest.mark.parametrize(
    "reason", ["dropout", "needs a gradient", "a bias for each head", "16-bit", "no result"]
)
def test_what_stays_pytorchs_is_in_the_summary(reason):
    *tensors, _ = inputs(1, 2, 2, 9, 9, 16, torch.float32 if reason == "16-bit" else HALF)
    mask = torch.zeros(2 if "bias" in reason else 1, 9, 9, dtype=tensors[0].dtype, device=WHERE)
    mask.requires_grad_("gradient" in reason)
    function, graphs = compiled(
        lambda *given: attend(*given, dropout_p=0.5 * (reason == "dropout"))
    )
    with tilewright.settings(mode="serve" if reason == "no result" else "predict"):
        function(*tensors, mask)
    lines = str(tilewright.summary()).splitlines()
    assert calls(graphs[0]) == [0, 0, 0]
    assert any("attention with a mask" in line and reason in line for line in lines)


@torch.no_grad()
def test_a_frozen_store_serves_every_length_of_a_tuned_bucket():
    misses = tilewright.stats().misses
    for mode, length in (("tune", 20), ("frozen", 27)):
        torch.compiler.reset()
        tensors, mask = (
            inputs(1, 2, 2, length, length, 16, HALF),
            mask_of("causal", 1, 2, length, length),
        )
        with tilewright.settings(mode=mode, effort="quick"):
            function, graphs = compiled(lambda *given: attend(*given), dynamic=True)
            assert_right([function(*tensors[:3], mask)], exact(tensors, mask)[:1])
        assert calls(graphs[0]) == [1, 1, 0]
    assert tilewright.stats().misses == misses
