"""The Python examples in the README and docs run, each page from top to bottom."""

import re

import pytest

from support import ROOT

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = {
    page.name: examples
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (examples := EXAMPLE.findall(page.read_text(encoding="utf-8")))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch):
    if "onnx" in "".join(PAGES[page]):
        pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    if "ai_edge_litert" in "".join(PAGES[page]):
        pytest.importorskip("ai_edge_litert", reason="needs the litert extra")
    if 'target="litert-micro"' in "".join(PAGES[page]):
        pytest.importorskip("tflite_micro", reason="needs the litert-micro extra")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(PAGES[page]), page, "exec"), {})
