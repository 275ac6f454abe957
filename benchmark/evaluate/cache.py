"""Scores that were played before, each stored under a hash of everything known to decide it."""

import contextlib
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

from benchmark.common.kept_policies import EVAL_RETURN
from benchmark.common.run_directories import is_number

PACKAGES = ("torch", "numpy", "envpool", "gymnasium", "mujoco")


def cache_key(*parts: Any) -> str:
    versions = [importlib.metadata.version(name) for name in PACKAGES]
    return hashlib.sha256(json.dumps([versions, *parts], sort_keys=True).encode()).hexdigest()


class ScoreCache:
    """A file that only grows, so that neither Ctrl-C nor other settings lose what has been played."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scores: dict[str, dict[str, Any]] = {}
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a damaged line is played again
                row = json.loads(line)
                if row["returns"] and all(map(is_number, [row[EVAL_RETURN], *row["returns"]])):
                    self.scores[row.pop("key")] = row

    def add(self, key: str, scores: dict[str, Any]) -> None:
        self.scores[key] = scores
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps({"key": key} | scores))  # the line before may have been cut short
