"""benchmark.run keeps within a GPU's memory. The GPU and the script are stand-ins."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import SUPPORT

from benchmark.run import __main__ as run, gpus, workers

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs flock")


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    """The runs go on until the runner has found the GPU full."""
    shutil.copy(SUPPORT / "gpu_script.py", "fork.py")
    Path("nvidia-smi").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S fork.py "$@"\n')
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(workers, "POLL_SECONDS", 0.02)
    limit_to = gpus.Gpu.limit_to
    monkeypatch.setattr(gpus.Gpu, "limit_to", lambda *args: limit_to(*args) or Path("go").touch())


def sweep(*words):
    """The exit status, the most runs that shared the GPU, and how often one ran out of memory."""
    status = run.main(["--command=fork.py", "--no-track", "--workers=4", *words])
    logs = "".join(path.read_text() for path in Path("runs").rglob("output.log"))
    return status, max(map(int, re.findall(r"GPU: (\d+)", logs)), default=0), logs.count("out of memory")


@pytest.mark.parametrize(("megabytes", "at_once"), [(2800, 3), (6000, 1)])
def test_as_many_runs_start_as_fit(megabytes, at_once, capsys):
    assert sweep(f"--env-ids={megabytes}", "--num-seeds=4") == (0, at_once, 0)
    assert f"GPU GPU-1 has memory for {at_once} at a time" in capsys.readouterr().out


def test_a_run_that_is_crowded_out_starts_again():
    """Nothing foretells that the second environment needs so much more."""
    admit, admitted = gpus.Gpu.admit, []

    def small_one_first(gpu, planned):
        return (admitted or planned.env_id == "1000") and admit(gpu, planned) and not admitted.append(planned)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpus.Gpu, "admit", small_one_first)
        assert sweep("--env-ids", "1000", "9500", "--num-seeds=1") == (0, 1, 1)


def test_a_run_that_does_not_fit_alone_fails():
    assert sweep("--env-ids=20000", "--num-seeds=2") == (1, 0, 2)


def test_a_gpu_whose_memory_is_unknown_takes_one_run(monkeypatch):
    monkeypatch.setenv("FREE", "[N/A]")
    assert sweep("--env-ids=10", "--num-seeds=2") == (0, 1, 0)


def test_runs_on_the_cpu_ask_nothing_of_the_gpu(monkeypatch):
    Path("go").touch()
    monkeypatch.setattr(gpus.Gpu, "admit", None)
    assert sweep("--env-ids=10", "--num-seeds=2", "--", "--device=cpu")[0] == 0
    assert len(list(Path("runs").rglob("result.json"))) == 2
