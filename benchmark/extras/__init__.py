"""What the scripts' optional flags do, a file for each. A script imports this when a run needs it.

The `script.py` of a stored run calls the names in `__all__` for ever, so keep their arguments as they are.
"""

import sys
from typing import Any

from benchmark.extras import (
    critic_only,
    curriculum,
    environment,
    evaluation,
    init_from,
    kept_policies,
    log_info,
    origin,
    tensorboard_log,
    video,
)
from benchmark.extras.compiling import compiled
from benchmark.extras.curriculum import teach
from benchmark.extras.log_info import count_info
from benchmark.extras.upgrade import upgrade
from benchmark.extras.video import film

__all__ = ["attach", "compiled", "count_info", "film", "teach", "upgrade"]


def attach(run: Any) -> None:
    """Check a run's optional flags, and listen to its events for them. Nothing is written until the run starts."""
    args, script = run.args, sys.modules[type(run).__module__]
    # Listeners are called in this order. An evaluation may end the run, which the next two must know.
    wanted = {
        environment.attach: True,
        origin.attach: hasattr(run.spaces, "obs_origin") and not script.envpool_task(args),
        critic_only.attach: hasattr(args, "critic_only"),
        init_from.attach: args.init_from,
        log_info.attach: args.log_info,
        tensorboard_log.attach: args.tensorboard,
        video.attach: args.capture_video,
        evaluation.check_env_kwargs: args.eval_env_kwargs,
        evaluation.attach: args.eval_every or (args.stop_at_return, args.stop_at_success) != (None, None),
        kept_policies.attach: args.keep_every,
        curriculum.attach: args.curriculum is not None,
    }
    for extra in filter(wanted.get, wanted):
        with evaluation.generators_kept(run.device):  # trying an environment out must not change what a seed learns
            extra(run, script)
