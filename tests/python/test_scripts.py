"""The scripts in examples/scripts replay and get eager's losses, in a few steps on tiny models."""

import functools
import importlib
from pathlib import Path

import pytest
import torch

import stoker

pytestmark = pytest.mark.filterwarnings("error::stoker.EagerWarning")
exact = functools.partial(stoker.compile, fullgraph=True)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "scripts")
    return importlib.import_module


def tiny_language_model(**settings):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, ".": 1, "the": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = transformers.GPT2Config(
        vocab_size=3, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1, **settings
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".")
    return transformers.GPT2LMHeadModel(config), tokenizer


def assert_replays_like_eager(run):
    """`run` takes what to wrap functions in."""
    torch.manual_seed(0)
    expected = run(lambda target: target)
    torch.manual_seed(0)
    before = stoker.stats().replays
    assert run(exact) == pytest.approx(expected, rel=2e-3, abs=1e-4)
    assert stoker.stats().replays > before


@pytest.mark.parametrize("name", ["lstm", "transformer_encoder", "gan"])
def test_a_plain_script(script, name):
    assert_replays_like_eager(lambda wrap: list(script(name).train(wrap, 16)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "needs"), [("finetune", "transformers"), ("lora", "peft")])
def test_a_language_model(script, name, needs):
    pytest.importorskip(needs)
    assert_replays_like_eager(lambda wrap: list(script(name).train(wrap, 12, tiny_language_model)))


@pytest.mark.slow
def test_lightning(script):
    pytest.importorskip("lightning")
    assert_replays_like_eager(lambda wrap: script("lightning_module").train(wrap, 8))


def test_the_trainer(script):
    def load():
        # The Trainer cannot pass , so there are no random numbers to differ.
        return tiny_language_model(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)

    def run(wrap):
        return script("trainer").train("stoker" if wrap is exact else None, 6, load)["train_loss"]

    assert_replays_like_eager(run)
