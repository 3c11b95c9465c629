"""A saved folder in a process that imports torch_qdq early, late or never."""

import subprocess
import sys

import pytest
import torch

from held_models import language_model, tokens
from saved_models import trained
from support import assert_same_bits

pytestmark = pytest.mark.long

RUN = """
import sys, torch, transformers
def run(output):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    with torch.no_grad():
        torch.save(model(torch.load("batch.pt")).logits, output)
"""


@pytest.fixture
def expected(tmp_path):
    model, batch = language_model("mixtral", tie_word_embeddings=True), tokens()
    quantized = trained(model, weights=4, all_weights=True, learn_ranges=True)
    quantized.save_pretrained(tmp_path / "model")
    torch.save(batch, tmp_path / "batch.pt")
    with torch.no_grad():
        return {"float.pt": model(batch).logits, "quantized.pt": quantized(batch).logits}


def messages_of(program, folder):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_without_torch_qdq_and_then_with_it(expected, tmp_path):
    steps = """
run("float.pt")
assert "torch_qdq" not in sys.modules
import torch_qdq
print("<imported>", file=sys.stderr)
run("quantized.pt")
"""
    before, after = messages_of(RUN + steps, tmp_path).split("<imported>")
    assert "Unknown quantization type, got torch_qdq" in before
    assert "quantiz" not in after
    for file, logits in expected.items():
        assert_same_bits([torch.load(tmp_path / file)], [logits], file)


def test_with_torch_qdq_first(expected, tmp_path):
    start = """
import sys, torch, torch_qdq
torch_qdq.prepare(torch.nn.Linear(2, 2))
assert not {"transformers", "peft", "accelerate", "safetensors"} & sys.modules.keys()
"""
    assert "quantiz" not in messages_of(f"{start}{RUN}run('quantized.pt')", tmp_path)
    assert_same_bits([torch.load(tmp_path / "quantized.pt")], [expected["quantized.pt"]])
