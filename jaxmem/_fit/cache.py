"""The folder in which plans and measured rates are remembered. It never makes a run fail."""

import hashlib
import importlib.metadata
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jaxlib.version

from jaxmem._fit.stored import DAMAGE
from jaxmem._report import files, storage

T = TypeVar("T")


def directory() -> Path | None:
    setting = os.environ.get("JAXMEM_CACHE_DIR")
    if setting is None:
        setting = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxmem")
    # Processes that found different things in their caches would not compile the same programs.
    return Path(os.path.expanduser(setting)) if setting and jax.process_count() == 1 else None


def versions(*, tuned: bool) -> dict[str, str]:
    """A new release may find a better plan. What tuning measured stays, under the first's key."""
    try:
        ours = "0.1.0" if tuned else importlib.metadata.version("jaxmem")
    except importlib.metadata.PackageNotFoundError:
        ours = "not installed"
    flags = os.environ.get("XLA_FLAGS", "")
    return {"jaxmem": ours, "jaxlib": jaxlib.version.__version__, "flags": flags}


def path(kind: str, key: Any) -> Path | None:
    folder = directory()
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return folder and folder / f"{kind}-{digest[:32]}.json"


def read(file: Path | None, parse: Callable[[bytes], T]) -> T | None:
    if file is None:
        return None
    try:
        with file.open("rb") as opened:
            data = opened.read(storage.MOST_BYTES + 1)
        if len(data) > storage.MOST_BYTES:
            raise ValueError(f"it is larger than {storage.MOST_BYTES:_} bytes")
        return parse(data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, RecursionError, *DAMAGE) as error:
        warnings.warn(f"jaxmem ignores {file} and plans afresh: {error}", stacklevel=2)
        return None


def write(file: Path | None, text: Callable[[], str]) -> None:
    if file is None:
        return
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_atomically(file, text().encode())
    except (OSError, ValueError) as error:
        warnings.warn(
            f"jaxmem cannot write its cache: {error}. Set JAXMEM_CACHE_DIR to another folder, or "
            "to an empty string for no cache.",
            stacklevel=2,
        )
