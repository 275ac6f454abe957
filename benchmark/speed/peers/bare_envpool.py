"""The simulator alone, with random actions: the ceiling on any script's speed."""

import numpy as np

from benchmark.speed.peers.workload import Workload

ACTION_STD = 0.5


def bare_envpool(work: Workload) -> None:
    pool = work.make_pool()
    space = pool.action_space
    shape = (work.num_steps, work.args.num_envs, *space.shape)
    random = np.random.default_rng(0)
    if hasattr(space, "n"):
        actions = random.integers(space.n, size=shape)
    else:
        actions = random.normal(0, ACTION_STD, shape).clip(space.low, space.high)
    pool.reset()
    work.time_calls(pool, "step", "simulator")
    work.start()
    for step in range(0, work.steps, work.batch_size):
        for action in actions:
            pool.step(action)
        work.log(step + work.batch_size)
