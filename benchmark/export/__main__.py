"""The command line of benchmark.export."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from benchmark.common.cli import ToolError, parse_flags, run_tool
from benchmark.common.files import write_whole
from benchmark.common.kept_policies import pick_policy
from benchmark.common.scripts import load_script, script_of

PACKAGES = ["onnx", "onnx_ir", "onnxscript", "onnxruntime"]
MIN_TORCH = "2.13"  # as in the extra
INSTALL = "Install the extra: pip install -e '.[export]'"


@dataclass
class Flags:
    """Export a run's deterministic policy as one ONNX file. This executes the run directory's script.py.

    python -m benchmark.export RUN_DIR --out policy.onnx

    python -m benchmark.export RUN_DIR --out policy.onnx --checkpoint best
    """

    run_dir: Positional[Path]  # the directory of one run
    out: Path  # the .onnx file to write
    checkpoint: Annotated[str | None, arg(metavar="best|STEP")] = None  # a kept policy; if unset, the run's latest


def export(script_path: Path, saved: Path) -> tuple[bytes, str]:
    """The checked model of the policy in `saved`, and a description of it."""
    import torch

    if torch.__version__ < MIN_TORCH:  # which compares as a version
        raise ToolError(f"exporting needs torch {MIN_TORCH} or later, not {torch.__version__}. {INSTALL}")

    from benchmark.export.comparison import check_model
    from benchmark.export.graph import build_model
    from benchmark.export.recording import record

    torch.set_num_threads(1)  # leave the cores to a training run
    script = load_script(script_path)
    if not hasattr(script, "load_module"):
        raise ToolError(
            f"{script_path} is a fork from before BriskRL 0.2.0. Copy the run directory, replace its script.py by "
            "today's script with your edits, and export the copy. Or export the run with BriskRL 0.1.0."
        )
    try:
        config, checkpoint = script.load_run(saved)  # once for all, since a live run replaces its checkpoint
        config["source_sha256"] = script.SHA  # an edit to the run's own script.py deserves no warning
        vars(script)["load_run"] = lambda *_: (config, checkpoint)
        module, recording = script.load_module(saved), record(script, saved)
        model = build_model(script, module, recording)
        return model, check_model(model, script.load_policy(saved), recording)
    except (ValueError, RuntimeError) as error:
        if not hasattr(error, "exit_status"):
            raise  # from the environment, say, where the traceback helps
        raise ToolError(f"cannot play the policy in its environment, which the check needs: {error}") from error


def main(argv: list[str]) -> int:
    args = parse_flags(Flags, argv, "export")
    if args.out.suffix.lower() != ".onnx" or args.out.is_dir():
        raise ToolError(f"--out must name a file that ends in .onnx, not {args.out}")
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        raise ToolError(f"exporting needs {', '.join(missing)}. {INSTALL}")
    saved = pick_policy(args.run_dir, args.checkpoint)
    model, description = export(script_of(args.run_dir), saved.absolute())
    write_whole(args.out, model)
    print(description)
    print(f"wrote {args.out} ({len(model) / 1000:,.0f} kB) from {saved}")
    return 0


if __name__ == "__main__":
    run_tool(main)
