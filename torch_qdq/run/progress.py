"""Progress bars, which by default stay out of pipes and logs."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

from torch_qdq._checks import check_flags


def shows_progress(progress: bool | None) -> bool:
    if progress is not None:
        check_flags(progress=progress)
        return progress
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


def progress_bar(items: Iterable[Any], title: str, unit: str, is_shown: bool) -> "tqdm[Any]":
    return tqdm(items, title, unit=unit, leave=False, disable=not is_shown)
