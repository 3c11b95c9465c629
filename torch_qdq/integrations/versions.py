"""The oldest releases of the optional packages that our code can work with."""

import importlib

from torch.torch_version import TorchVersion

# pyproject.toml asks for more of the last two, as transformers 5 does not work with these.
OLDEST = {"transformers": "5.0", "peft": "0.16", "accelerate": "1.1"}


def shortfall(package: str, feature: str) -> str | None:
    """What to tell the user if the package, which they have imported already, is too old."""
    found, needed = importlib.import_module(package).__version__, OLDEST[package]
    if TorchVersion(found) >= needed:
        return None
    return (
        f"{feature} needs {package} {needed} or newer, but found {found}: "
        f"pip install --upgrade {package}"
    )


def require(package: str, feature: str) -> None:
    if message := shortfall(package, feature):
        raise ImportError(message)
