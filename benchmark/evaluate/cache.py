"""Returns that were played before, each stored under a hash of everything known to decide it."""

import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmark.common.run_directories import is_number

PACKAGES = ("torch", "numpy", "envpool", "gymnasium", "mujoco")


def package_versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in PACKAGES}


def current_env_source(env_id: str) -> str | None:
    """A digest of the module in `my_module:MyEnv-v0` and of the one with its entry point, as they are today."""
    module, _, name = env_id.rpartition(":")
    if not module:
        return None
    import gymnasium as gym

    if os.getcwd() not in sys.path:  # where a script looks too
        sys.path.insert(0, os.getcwd())
    try:
        with contextlib.chdir(Path.cwd()):
            files = [importlib.import_module(module).__file__]
        spec = gym.registry[name]
    except (ImportError, KeyError):  # for the script to explain
        return None
    entry = spec.entry_point or spec.vector_entry_point
    entry_module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", module)
    with contextlib.suppress(ImportError, ValueError):
        files.append(getattr(importlib.util.find_spec(entry_module), "origin", None))
    sources = [Path(file).read_bytes() for file in files if file and Path(file).is_file()]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:8]


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class ReturnsCache:
    """A file that only grows, so that neither Ctrl-C nor other settings lose what has been played."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.returns: dict[str, list[float]] = {}
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a damaged line is played again
                row = json.loads(line)
                if row["returns"] and all(map(is_number, row["returns"])):
                    self.returns[row["key"]] = row["returns"]

    def add(self, key: str, returns: list[float]) -> None:
        self.returns[key] = returns
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps({"key": key, "returns": returns}))  # the line before may have been cut short
