"""Keeping the runs on a GPU within its memory.

Nobody knows what a run needs until it has made an update. So runs start on a GPU one after the other, and the next
only if the free memory exceeds the most that any run has taken.
"""

import math
import re
import threading
from dataclasses import dataclass, field

from benchmark.common.machine import free_megabytes
from benchmark.common.run_directories import latest_progress
from benchmark.run.plan import PlannedRun

HEADROOM = 1.25  # since a run may grow after its first update
OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")


@dataclass
class Tenant:
    free_before: int  # megabytes
    cold_until: float  # the step up to which its log shows no update of this process
    measured: bool = False
    had_company: bool = False


@dataclass
class Gpu:
    name: str
    tenants: dict[int, Tenant] = field(default_factory=dict)  # by the id of the run
    largest: int = 0  # megabytes that one run has taken
    capacity: float = math.inf  # runs
    lock: threading.Lock = field(default_factory=threading.Lock)

    def admit(self, run: PlannedRun) -> bool:
        """Whether the run may start now. An empty GPU takes any run."""
        with self.lock:
            if len(self.tenants) >= self.capacity or not all(tenant.measured for tenant in self.tenants.values()):
                return False
            free = free_megabytes(self.name)
            if self.tenants and free <= HEADROOM * self.largest:
                self.limit_to(len(self.tenants))
                return False
            cold_until = max(latest_progress(run.dir).step, run.args.get("learning_starts") or 0)
            self.tenants[id(run)] = Tenant(free, cold_until)
            for tenant in self.tenants.values():
                tenant.had_company |= len(self.tenants) > 1
            return True

    def observe(self, run: PlannedRun) -> None:
        tenant = self.tenants[id(run)]
        if not tenant.measured and latest_progress(run.dir).step > tenant.cold_until:
            self.largest = max(self.largest, tenant.free_before - free_megabytes(self.name))
            tenant.measured = True

    def release(self, run: PlannedRun, error: str) -> bool:
        """Whether the others left the run too little memory. It can then try again, with fewer of them."""
        with self.lock:
            crowded_out = self.tenants.pop(id(run)).had_company and bool(OUT_OF_MEMORY.search(error))
            if crowded_out:
                self.limit_to(max(1, min(self.capacity - 1, len(self.tenants))))
            return crowded_out

    def limit_to(self, runs: float) -> None:
        self.capacity = runs
        print(f"GPU {self.name} has memory for {runs} at a time. The other runs wait.\n", end="", flush=True)
