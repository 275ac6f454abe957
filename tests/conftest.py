import os
import sys

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("whole_runs")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_X_DISABLE_STATS="true")
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # even a single rank of ppo_atari_multigpu.py listens
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Every test works in an empty folder, and W&B keeps its files there too."""
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".wandb"))
