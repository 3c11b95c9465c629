"""What the compiler made of the CUDA kernels, read from the built library. Needs no GPU."""

import re
import shutil
import subprocess

import pytest

from torch_qdq._extension import native

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not native.has_cuda, reason="needs the CUDA build"),
    pytest.mark.skipif(not shutil.which("cuobjdump"), reason="needs cuobjdump and nvdisasm"),
]


def dump(option):
    command = ["cuobjdump", "--gpu-architecture", "sm_90", option, native.__file__]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, *names_and_bodies = re.split(r"Function ?:? (\w+)", text)
    if not names_and_bodies:
        pytest.skip("needs a build for sm_90")
    return dict(zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True))


def element_bytes(mangled_name):
    """Those of the widest operand that a kernel reads, and of the one that it writes."""
    name = subprocess.run(["c++filt", mangled_name], capture_output=True, text=True).stdout
    if "table_kernel" in name:
        return (2, 4) if "TableLayout)1" in name else (1, 1)
    _, input, output, other, _ = re.search("Signature<(.*?)>", name)[1].split(", ")
    sizes = {"Absent": 0, "char": 1, "short": 2, "Float16": 2, "int": 4, "float": 4}
    sizes |= {"long": 8, "double": 8}

    def size(type_name):
        return next(size for suffix, size in sizes.items() if type_name.endswith(suffix))

    return max(size(input), size(other)), size(output)


def test_no_kernel_has_a_stack_frame_or_spills():
    usage = dump("--dump-resource-usage")
    assert [name for name, text in usage.items() if not re.search("STACK:0 .*LOCAL:0 ", text)] == []


def test_widest_operand_moves_in_128_bits():
    code = dump("--dump-sass")
    kernels = {
        name: text for name, text in code.items() if re.search("(run|column|table)_kernel", name)
    }
    assert len(kernels) > 200
    for name, text in kernels.items():
        reads, writes = element_bytes(name)
        assert "LDG.E.128" in text or reads < writes, name
        assert "STG.E.128" in text or writes < reads, name


def test_unpacked_weights_are_written_in_128_bits():
    kernels = [text for name, text in dump("--dump-sass").items() if "unpack_kernel" in name]
    assert ["STG.E.128" in text for text in kernels] == [True] * 4
