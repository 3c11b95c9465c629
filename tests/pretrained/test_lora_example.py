"""examples/lora.py, on a tiny model."""

import re
import string
import sys

import pytest

from held_models import language_model, transformers
from saved_models import description_in

lora = pytest.importorskip("lora", reason="needs the examples extra")
pytestmark = pytest.mark.long


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models

    letters = {letter: index for index, letter in enumerate(string.ascii_letters + " .")}
    backend = Tokenizer(models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    language_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path)

    def run(*options):
        sizes = "--steps", "6", "--tests", "4"
        monkeypatch.setattr(sys, "argv", ["lora.py", str(tmp_path), *sizes, *map(str, options)])
        lora.main()
        lines = re.findall(r"^(.+): perplexity (.+)$", capsys.readouterr().out, re.MULTILINE)
        return {step: float(perplexity) for step, perplexity in lines}

    return run


def test_training_through_the_quantizers(run, tmp_path):
    found = run("--output", tmp_path / "output")
    assert list(found) == ["Float", "Quantized", "Trained", "Merged", "Saved and loaded"]
    assert found["Float"] != found["Quantized"] > found["Trained"]
    assert found["Trained"] == found["Merged"] == found["Saved and loaded"]
    assert description_in(tmp_path / "output")["groups"][0]["weights"]["block_size"] == 32


def test_quantizing_last(run):
    found = run("--quantize-last")
    assert list(found) == ["Float", "Trained", "Merged", "Quantized", "Saved and loaded"]
    assert found["Float"] > found["Merged"] != found["Quantized"] == found["Saved and loaded"]


def test_text_that_is_too_short(run):
    with pytest.raises(SystemExit, match="tokens, but 25600000 are needed"):
        run("--steps", 100_000)
