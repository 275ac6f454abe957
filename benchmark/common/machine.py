"""The cores and GPUs that this process may use, and how workers share them."""

import os
import subprocess
from dataclasses import dataclass

import joblib


def count_cores() -> int:
    """Within the process's affinity and a container's quota."""
    return joblib.cpu_count()


def ask_nvidia_smi(column: str, *options: str) -> list[str]:
    """A word for each GPU. Nothing if there is no NVIDIA driver."""
    try:
        query = ["nvidia-smi", f"--query-gpu={column}", "--format=csv,noheader,nounits", *options]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def list_gpus() -> list[str]:
    """Values for CUDA_VISIBLE_DEVICES, one per GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return ask_nvidia_smi("uuid")  # CUDA may number them in another order
    return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]


def free_megabytes(gpu: str) -> int:
    """0 if the driver does not say."""
    answer = "".join(ask_nvidia_smi("memory.free", f"--id={gpu}"))
    return int(answer) if answer.isdecimal() else 0


@dataclass
class Slot:
    """One worker's share of the machine."""

    threads: int
    gpus: list[str]

    @property
    def variables(self) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": str(self.threads)}
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        return variables


def divide(cores: int, gpus: list[str], workers: int) -> list[Slot]:
    """Share everything out. With more workers than cores or GPUs, each gets one and they take turns."""
    cores_each, spare_cores = divmod(cores, workers)
    slots = []
    for worker in range(workers):
        threads = cores_each + 1 if worker < spare_cores else cores_each
        own_gpus = gpus[worker % len(gpus) :: workers] if gpus else []
        slots.append(Slot(threads=max(1, threads), gpus=own_gpus))
    return slots
