"""`python -m torch_qdq` prints what was built and which kernels are in use."""

import platform

import torch

import torch_qdq
from torch_qdq._extension import native, rebuild_instructions, why_no_cuda


def _describe_cuda() -> str:
    if not native.has_cuda:
        return "not built"
    if not torch.cuda.is_available():
        return "built, but no GPU is visible"
    return f"built, on {torch.cuda.get_device_name()}"


def main() -> None:
    facts = {
        "torch_qdq": torch_qdq.__version__,
        "built for": f"torch {torch.__version__}, {platform.machine()}",
        "library": native.__file__,
        "CPU kernels": native.cpu_kernels,
        "CPU threads": torch.get_num_threads(),
        "CUDA kernels": _describe_cuda(),
    }
    for name, value in facts.items():
        print(f"{name:<14}{value}")
    if reason := why_no_cuda():
        print(f"\n{reason}")
        if torch.version.cuda:  # A plain pip install would keep or reuse this build.
            print(rebuild_instructions())


if __name__ == "__main__":
    main()
