"""What happens below the lower bounds of transformers, peft and accelerate, which are faked."""

import importlib
import re
from types import SimpleNamespace

import pytest

import torch_qdq as qdq
from held_models import language_model, tokens, transformers
from saved_models import BLOCKS, description_in, load, saved
from support import ROOT
from torch_qdq.integrations import generation, versions
from torch_qdq.integrations.pretrained import register_with_transformers
from torch_qdq.integrations.transformers import rope_parameters_of

peft = pytest.importorskip("peft", reason="needs the examples extra")
accelerate = pytest.importorskip("accelerate", reason="needs the examples extra")

OLD_TRANSFORMERS = r"needs transformers 5\.0 or newer, but found 4\.57\.6"


@pytest.fixture
def pretend(monkeypatch):
    language_model("llama")  # transformers replaces its own module as it loads the first model.
    return lambda name, version: monkeypatch.setattr(
        importlib.import_module(name), "__version__", version
    )


def test_transformers_4_prepares_but_warns_of_saving_and_does_not_load(
    pretend, tmp_path, monkeypatch
):
    pretend("transformers", "4.57.6")
    with pytest.warns(UserWarning, match=OLD_TRANSFORMERS):
        saved(tmp_path)
    assert description_in(tmp_path)["groups"]

    auto = importlib.import_module("transformers.quantizers.auto")
    for table in "AUTO_QUANTIZATION_CONFIG_MAPPING", "AUTO_QUANTIZER_MAPPING":
        monkeypatch.setattr(auto, table, {})
    register_with_transformers(qdq.prepare)
    with pytest.raises(ImportError, match=OLD_TRANSFORMERS):
        load(tmp_path)
    with pytest.raises(ImportError, match=OLD_TRANSFORMERS):
        generation.check_cache("cache", transformers.DynamicCache(), language_model("llama"))


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_rope_settings_of_transformers_4_are_found(scaling):
    config = SimpleNamespace(rope_theta=500.0, rope_scaling=scaling, get_text_config=lambda: config)
    (found,) = rope_parameters_of(SimpleNamespace(config=config))
    assert (found["rope_theta"], found["rope_type"]) == (500, "linear" if scaling else "default")


def test_old_peft_matters_only_with_adapters(pretend):
    pretend("peft", "0.9.0")
    model = language_model("llama")
    qdq.prepare(model)
    with pytest.raises(ImportError, match=r"needs peft 0\.16 or newer, but found 0\.9\.0"):
        qdq.prepare(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))


def test_old_accelerate_matters_only_with_offloading(pretend):
    pretend("accelerate", "1.0.1")
    qdq.refine(qdq.prepare(language_model("llama"), **BLOCKS), [tokens()], methods=["gptq"])
    offloaded = accelerate.cpu_offload(language_model("llama"), "cpu")
    with pytest.raises(ImportError, match=r"needs accelerate 1\.1 or newer, but found 1\.0\.1"):
        qdq.refine(qdq.prepare(offloaded, **BLOCKS), [tokens()], methods=["gptq"])


@pytest.mark.parametrize("package", versions.OLDEST)
def test_what_the_extra_installs_is_new_enough(package, pretend):
    (bound,) = re.findall(rf'"{package}>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    pretend(package, bound)
    assert versions.shortfall(package, "") is None
