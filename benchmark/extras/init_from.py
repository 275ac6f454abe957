"""--init-from: take what another run has learned. The optimiser, the schedules and any replay start afresh."""

import contextlib
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchmark.extras.idle_inputs import disconnect_idle_inputs
from benchmark.extras.kept_policies import learned
from benchmark.extras.upgrade import fit_to


def describe_network(states: dict[str, Any], layers: list[list[str]], args: Any) -> dict[str, Any]:
    """All that two runs must have in common, by name. The two flags change what the weights are given."""
    parts = {"--norm-pixels": getattr(args, "norm_pixels", None)}
    parts["--critic-only"] = sorted(getattr(args, "critic_only", []))
    parts["--tanh-actor"] = getattr(args, "tanh_actor", None)
    for name, state in states.items():
        parts |= {f"{name}.{key}": tuple(x.shape) for key, x in state.items() if isinstance(x, Tensor)}
        parts[name] = "present"
    return parts | {f"agent.{name}": kind for name, kind in layers}


def load_source(run: Any, script: Any, source: Path) -> None:
    config, checkpoint = script.load_run(source)
    fit_to(run, config, checkpoint)
    if checkpoint["spaces"] != run.spaces:
        raise script.UsageError(
            f"--init-from {source} was trained on {checkpoint['spaces']}, and this run has {run.spaces}. "
            "Use an environment with the same spaces, or train from scratch."
        )
    folder, wanted, layers = config["script"].parent, learned(run), config.get("layers") or []
    theirs = describe_network({name: checkpoint[name] for name in wanted if name in checkpoint}, layers, config["args"])
    states = {name: item.state_dict() for name, item in wanted.items()}
    ours = describe_network(states, run.config["layers"] if layers else [], run.args)
    if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        changes = [f"{name} was {theirs.get(name, 'absent')}, now {ours.get(name, 'absent')}" for name in names[:3]]
        raise script.UsageError(
            f"--init-from {source} holds another network: {'; '.join(changes)}. "
            f"Use {config['script']}, and the network's flags from the config.json beside it."
        )
    vars(run.spaces).update(vars(checkpoint["spaces"]))  # for what they learned from the first observation
    for name, item in wanted.items():
        item.load_state_dict(checkpoint[name])

    file = source / "checkpoint.pt" if source.is_dir() else source
    step, digest = checkpoint["progress"]["global_step"], hashlib.sha256(file.read_bytes()).hexdigest()
    run.config["origin"] = {"path": str(file.absolute()), "global_step": step, "sha256": digest}
    print(f"starting from {file}, at its step {step:,}")
    if config["source_sha256"] not in (None, script.SHA):  # a change inside a `forward` cannot be seen
        warnings.warn(f"Another script trained {source}. If its network differs, use {config['script']}.", stacklevel=1)
    if getattr(run.args, "init_noise", None) != getattr(script.Args, "init_noise", None):
        warnings.warn("--init-noise has no effect with --init-from, which brings the learned noise.", stacklevel=1)
    if file.name == "checkpoint.pt" and not (folder / "result.json").exists():
        warnings.warn(f"{folder} is unfinished, so this run starts from its latest checkpoint.", stacklevel=1)


def attach(run: Any, script: Any) -> None:
    if is_new := not (run.path / "checkpoint.pt").exists():
        load_source(run, script, run.args.init_from)
    else:
        for source in (run.args.init_from, run.path):  # a resume does not need the source
            with contextlib.suppress(script.UsageError, script.RunError):
                fit_to(run, *script.load_run(source))
    origin = run.config.get("origin")

    def begin() -> None:
        if run.config.get("origin") != origin and is_new:  # a start that left no checkpoint had read other weights
            run.config["origin"] = origin
            with script.replacing(run.path / "config.json") as file:
                file.write(json.dumps(run.config, indent=2).encode())
        if is_new and run.args.save_model:  # from here on the source may go
            run.take_snapshot()
            run.save()
        if run.global_step == 0:
            copies = [x for name, x in learned(run).items() if isinstance(x, nn.Module) and name != "agent"]
            disconnect_idle_inputs(run.state["agent"], copies, getattr(run.spaces, "action_size", 0))

    run.listeners["start"].append(begin)
