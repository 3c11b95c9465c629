"""`python -m torch_qdq` prints what was built and which kernels are in use."""

import platform

import torch

import torch_qdq
from torch_qdq._extension import native


def main() -> None:
    facts = {
        "torch_qdq": torch_qdq.__version__,
        "built for": f"torch {torch.__version__}, {platform.machine()}",
        "library": native.__file__,
        "CPU kernels": native.cpu_kernels,
        "CPU threads": torch.get_num_threads(),
        "CUDA kernels": "not built",
    }
    for name, value in facts.items():
        print(f"{name:<14}{value}")


if __name__ == "__main__":
    main()
