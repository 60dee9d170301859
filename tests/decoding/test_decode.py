"""`tilewright.decode` gives what transformers' own loop gives, or runs that loop."""

import functools
import gc
import logging
import weakref

import pytest
import torch
from backend_passes import generating_no_code
from checkpoints import loaded, tiny, transformers
from helpers import WHERE
from scipy import stats
from torch._dynamo.utils import counters

import tilewright
from tilewright._core import ledger
from tilewright._core.log import warn_once
from tilewright._decoding import decode as entry, loop

pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("new_compiler")]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 40}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
SIZES |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": None}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """A state starts small, so that a short request outgrows it."""
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "torch")
    monkeypatch.setattr(loop, "MIN_CAPACITY", 16)
    monkeypatch.setattr(loop, "MIN_ROOM", 4)
    warn_once.cache_clear()
    with generating_no_code():
        yield


def model_of(kind="llama", **fields):
    return tiny(kind, **SIZES | fields).to(WHERE)


def prompts(*lengths):
    """Padded on the left."""
    places = torch.arange(max(lengths), device=WHERE)
    mask = (places >= max(lengths) - torch.tensor(lengths, device=WHERE)[:, None]).long()
    return {"input_ids": torch.randint_like(mask, 1, 40) * mask, "attention_mask": mask}


def decoded(model, **arguments):
    """Fails if the request goes to transformers' loop."""
    before = ledger.NOTES.copy()
    result = model.generate(**arguments, custom_generate=tilewright.decode)
    assert not [line for _, line in ledger.NOTES - before if "generate" in line]
    return result


def assert_as_transformers(model, **arguments):
    found, expected = decoded(model, **arguments), model.generate(**arguments, disable_compile=True)
    assert found.tolist() == expected.tolist()
    return found


def cache_in(output):
    return next(output[name] for name in ("cache", "past_key_values") if name in output)


class Collector:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


def test_a_padded_batch_with_every_usual_option_compiles_once():
    model, inputs = model_of(), prompts(5, 2, 7) | {"max_new_tokens": 40}
    graphs = counters["stats"]["unique_graphs"]
    tokens = assert_as_transformers(model, **inputs)
    ends = {"eos_token_id": tokens[[0, 1, 2], [9, 20, 14]].tolist()}
    assert assert_as_transformers(model, **inputs, **ends).shape[1] <= 21
    assert_as_transformers(model, **inputs, **ends, min_new_tokens=12, repetition_penalty=1.4)
    assert_as_transformers(model, **inputs, **ends, cache_implementation="static")
    assert_as_transformers(model, **prompts(15, 15, 15), max_new_tokens=1)
    with torch.inference_mode():
        assert_as_transformers(model, **prompts(30, 1, 4), max_new_tokens=3)

    ours, theirs = Collector(), Collector()
    decoded(model, **inputs, **ends, streamer=ours)
    model.generate(**inputs, **ends, streamer=theirs)
    assert ours.events == theirs.events
    assert counters["stats"]["unique_graphs"] == graphs + 1


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6}),
        ("gpt2", {"n_positions": 32}),
        ("mixtral", {"num_local_experts": 4, "experts_implementation": "batched_mm"}),
    ],
)
@pytest.mark.oldest_only
def test_other_architectures(kind, fields):
    assert_as_transformers(model_of(kind, **fields), **prompts(9, 4), max_length=32)


def test_a_quantised_checkpoint():
    model = loaded("awq")
    inputs = {"input_ids": torch.tensor([[3, 5, 7]], device=WHERE), "max_new_tokens": 6}
    found = decoded(model, **inputs, min_new_tokens=6)
    with torch.no_grad():  # in 16 bits, two words may tie
        logits = model(found).logits[0, 2:-1].float()
    shortfall = logits.amax(1) - logits.gather(1, found[0, 3:, None])[:, 0]
    assert shortfall.max() <= 0.02 * logits.abs().max()


def test_a_conversation_goes_on_from_the_cache():
    model, options = model_of(), {"max_new_tokens": 20, "return_dict_in_generate": True}
    inputs = prompts(4)
    ours, theirs = decoded(model, **inputs, **options), model.generate(**inputs, **options)
    for found, expected in zip(cache_in(ours).layers, cache_in(theirs).layers, strict=True):
        torch.testing.assert_close(found.keys, expected.keys, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(found.values, expected.values, rtol=1e-3, atol=1e-3)
    longer = torch.cat([ours.sequences, prompts(3)["input_ids"]], 1)
    inputs = {"input_ids": longer, "attention_mask": torch.ones_like(longer), "max_new_tokens": 9}
    found = decoded(model, **inputs, past_key_values=cache_in(ours))
    assert found.tolist() == model.generate(**inputs).tolist()


@pytest.mark.parametrize(
    "options", [{"temperature": 1.5, "top_k": 9}, {"top_k": 0, "top_p": 0.8, "min_p": 0.05}]
)
@pytest.mark.oldest_only
def test_sampled_tokens_have_the_models_distribution(options):
    """The reference is worked out here, from the logits of whole sequences."""
    model, prompt, count = model_of(), prompts(3)["input_ids"], 2000

    @torch.no_grad()
    def chances(tokens):
        logits = model(tokens).logits[:, -1].double() / options.get("temperature", 1)
        ranked, order = logits.softmax(1).sort(descending=True)
        is_kept = (ranked.cumsum(1) - ranked < options.get("top_p", 2)) & (
            ranked >= options.get("min_p", 0) * ranked[:, :1]
        )
        is_kept[:, options["top_k"] or 40 :] = False
        kept = ranked * is_kept
        return torch.zeros_like(kept).scatter(1, order, kept / kept.sum(1, keepdim=True))

    words = torch.arange(40, device=WHERE)[:, None]
    expected = chances(prompt).T * chances(torch.cat([prompt.expand(40, -1), words], 1))
    arguments = {"input_ids": prompt.expand(count, -1), "max_new_tokens": 2, "do_sample": True}
    torch.manual_seed(1)
    tokens = decoded(model, **arguments, **options)
    found = torch.bincount(40 * tokens[:, -2] + tokens[:, -1], minlength=1600).cpu().double()
    expected = count * expected.flatten().cpu()
    assert not found[expected == 0].any()
    is_common = expected >= 5
    found, expected = ([*x[is_common], x[~is_common].sum() + 1] for x in (found, expected))
    assert len(found) > 10 and stats.chisquare(found, expected).pvalue > 1e-3
    torch.manual_seed(1)
    assert torch.equal(decoded(model, **arguments, **options), tokens)


def test_a_changed_model_is_not_run_by_the_old_graph():
    model, inputs = model_of(), prompts(4) | {"max_new_tokens": 8}
    first = assert_as_transformers(model, **inputs)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    second = assert_as_transformers(model, **inputs)
    for layer in model.model.layers:
        layer.self_attn.scaling *= 30
    third = assert_as_transformers(model, **inputs)
    assert first.tolist() != second.tolist() != third.tolist()


def test_a_model_takes_its_states_with_it():
    model = model_of()
    decoded(model, **prompts(4), max_new_tokens=2)
    kept = weakref.ref(entry._kept[model])
    del model
    torch.compiler.reset()
    gc.collect()
    assert kept() is None


def stop_at_ten(tokens, scores):
    return torch.full((len(tokens),), tokens.shape[1] >= 10, device=tokens.device)


def with_a_hook(model):
    model.model.norm.register_forward_hook(lambda *_: None)


def with_its_own_inputs(model):
    stock = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = functools.wraps(stock)(lambda *a, **k: stock(*a, **k))


def with_a_branch(model):
    stock = model.model.norm.forward
    model.model.norm.forward = lambda x: stock(x if x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (None, {"num_beams": 2, "streamer": None}, "it uses beam_search"),
        (None, {"prompt_lookup_num_tokens": 2}, "it uses assisted_generation"),
        (None, {"no_repeat_ngram_size": 2}, "it uses NoRepeatNGramLogitsProcessor"),
        (None, {"stopping_criteria": [stop_at_ten]}, "it stops by function"),
        (None, {"use_cache": False}, "it keeps no cache"),
        (None, {"max_new_tokens": 70}, "past the model's last position"),
        (with_a_hook, {}, "model.norm has a hook"),
        (with_its_own_inputs, {}, "prepares its own inputs"),
        (with_a_branch, {}, "cannot be one graph"),
        (torch.nn.Module.train, {}, "is in training mode"),
    ],
)
def test_the_rest_goes_to_transformers_with_one_line(change, options, reason, caplog):
    model, inputs = model_of(max_position_embeddings=64), prompts(4) | {"max_new_tokens": 9}
    if change:
        change(model)
    theirs = Collector()
    expected = model.generate(**inputs | {"streamer": theirs} | options)
    for _ in range(2):
        given = inputs | {"streamer": (ours := Collector())} | options
        found = model.generate(**given, custom_generate=tilewright.decode)
        assert found.tolist() == expected.tolist() and ours.events == theirs.events
    (line,) = (r for r in caplog.records if r.name == "tilewright" and r.levelno >= logging.WARNING)
    assert reason in line.getMessage() and reason in str(tilewright.summary())


def test_it_is_not_for_calling_by_hand():
    with pytest.raises(tilewright.ArgumentError, match="custom_generate"):
        tilewright.decode(model_of(), None, [], [], transformers.GenerationConfig())


@pytest.mark.gpu
def test_later_requests_replay_one_graph_of_our_kernels(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "triton")
    monkeypatch.setattr(loop, "MIN_CAPACITY", 64)
    model = model_of()
    assert_as_transformers(model, **prompts(4, 9), max_new_tokens=20)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert_as_transformers(model, **prompts(11, 3), max_new_tokens=30)
