"""Export a run's deterministic policy as one ONNX file. This executes the run directory's script.py.

python -m benchmark.export RUN_DIR --out policy.onnx
python -m benchmark.export RUN_DIR --out policy.onnx --checkpoint best
"""

import argparse
import importlib.util
import os
import tempfile
from pathlib import Path

from benchmark.common.cli import ToolError, make_parser, run_tool
from benchmark.common.kept_policies import pick_policy
from benchmark.common.run_directories import read_args
from benchmark.common.scripts import load_script

PACKAGES = ["onnx", "onnx_ir", "onnxscript", "onnxruntime"]
MIN_TORCH = "2.13"  # as in the extra
INSTALL = "Install the extra: pip install -e '.[export]'"


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = make_parser("export", __doc__)
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR")
    add("--out", type=Path, required=True, metavar="FILE", help="the .onnx file to write")
    add("--checkpoint", metavar="best|STEP", help="a policy that --keep-every kept (default: the run's checkpoint)")
    args = parser.parse_args(argv)
    if args.out.suffix.lower() != ".onnx" or args.out.is_dir():
        parser.error(f"--out must name a file that ends in .onnx, not {args.out}")
    return args


def export(run_dir: Path, saved: Path) -> tuple[bytes, str]:
    """The checked model of the policy in `saved`, and a description of it."""
    import torch

    if torch.__version__ < MIN_TORCH:  # which compares as a version
        raise ToolError(f"exporting needs torch {MIN_TORCH} or later, not {torch.__version__}. {INSTALL}")

    from benchmark.export.comparison import check_model, expected_actions, open_session
    from benchmark.export.graph import build_model
    from benchmark.export.observations import record

    torch.set_num_threads(1)  # leave the cores to a training run
    script = load_script(run_dir / "script.py")
    try:
        policy = script.load_policy(saved.absolute())  # once only, since a live run replaces its checkpoint
        recording = record(script, saved.absolute(), read_args(run_dir).get("critic_only", []))
        expected = expected_actions(policy, recording)  # before tracing can disturb the policy
    except SystemExit as error:  # an older script lets it through
        raise ToolError(f"the environment called sys.exit({error.code!r}). Have it end the episode instead.") from error
    except Exception as error:
        if type(error).__module__ != script.__name__:
            raise  # from the environment, say, where the traceback helps
        raise ToolError(f"cannot play the policy in its environment, which the check needs: {error}") from error
    model = build_model(script, policy, recording)
    difference = check_model(model, expected, recording)
    session = open_session(model)
    lines = [
        f"{kind} {entry.name}: {entry.type} [{', '.join(map(str, entry.shape))}]"
        for kind, entries in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for entry in entries
    ]
    lines.append(f"checked against load_policy on {len(recording.starts)} observations: {difference}")
    return model, "\n".join(lines)


def write_whole(path: Path, content: bytes) -> None:
    """A crash or a full disk leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        raise ToolError(f"exporting needs {', '.join(missing)}. {INSTALL}")
    saved = pick_policy(args.run_dir, args.checkpoint)
    if args.checkpoint is None and not (args.run_dir / "checkpoint.pt").exists():
        raise ToolError(
            f"there is no checkpoint.pt in {args.run_dir}. Pass the directory of one run that has saved, "
            "or wait for its first save."
        )
    model, description = export(args.run_dir, saved)
    write_whole(args.out, model)
    print(description)
    print(f"wrote {args.out} ({len(model) / 1000:,.0f} kB) from {saved}")
    return 0


if __name__ == "__main__":
    run_tool(main)
