"""benchmark.sync: give other files a script's tail, from its `# ---- plumbing` line to its end."""

import builtins
import difflib
import io
import os
import re
import symtable
import tokenize
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from benchmark.common.cli import ToolError, parse_flags, run_tool
from benchmark.common.files import write_whole

BANNER = "# ---- plumbing"


@dataclass
class Flags:
    """Replace the plumbing of other scripts, or of forks, with that of a script.

    python -m benchmark.sync algos/ppo_continuous.py

    python -m benchmark.sync algos/ppo_continuous.py my_fork.py --check
    """

    script: Positional[Path]  # the script to copy from
    targets: Positional[list[Path]] = field(default_factory=list)  # if none, its folder's other scripts with a banner
    check: bool = False  # write nothing, and exit with 1 if anything would change


@dataclass
class Script:
    path: Path
    encoding: str
    head: list[str]  # lines, with the file's own endings
    tail: list[str]  # from the banner on


def read_script(path: Path) -> Script:
    if not path.is_file():
        raise ToolError(f"{path} is not a file. Give the path of a script, such as algos/ppo_continuous.py.")
    data = path.read_bytes()
    try:
        compile(data, path, "exec", dont_inherit=True)  # which runs nothing
        encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
        lines = io.StringIO(data.decode(encoding), newline="").readlines()
    except (SyntaxError, ValueError) as error:
        raise ToolError(f"{path} is not valid Python: {error}. Correct it, and run the command again.") from None
    banners = [index for index, line in enumerate(lines) if line.startswith(BANNER)]
    if len(banners) != 1:
        raise ToolError(
            f"{path} has {len(banners)} lines that start `{BANNER}`. It needs one, where its algorithm ends."
        )
    return Script(path, encoding, lines[: banners[0]], lines[banners[0] :])


def global_names(lines: list[str]) -> tuple[set[str], set[str]]:
    """The names that some code defines at its top level, and those that it needs from elsewhere."""
    scopes = [symtable.symtable("".join(lines), "script", "exec")]
    defined = {symbol.get_name() for symbol in scopes[0].get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    for scope in scopes:
        scopes += scope.get_children()
    used = {symbol.get_name() for scope in scopes for symbol in scope.get_symbols() if symbol.is_global()}
    return defined, used - defined - set(dir(builtins))


def check_fit(source: Script, target: Script) -> None:
    """Refuse a tail that would break the file."""
    (_, undefined_before), (_, undefined) = (global_names(target.head + each.tail) for each in (target, source))
    missing = undefined - undefined_before - global_names(source.head + source.tail)[1]
    for flag in set(re.findall(r"\bargs\.(\w+)", "".join(source.tail))):
        source_has, target_has = (re.search(rf"^ +{flag}:", "".join(each.head), re.M) for each in (source, target))
        if source_has and not target_has and not re.search(rf"\b{flag}\b", "".join(target.head + target.tail)):
            missing.add(f"Args.{flag}")
    if missing:
        raise ToolError(
            f"with the new plumbing, {target.path} would lack {', '.join(sorted(missing))}. Define or import them "
            f"above its banner, or move your edits into a fresh copy of {source.path.name}."
        )
    ours, theirs, plumbing = (global_names(lines)[0] for lines in (target.head, source.head, source.tail))
    if hidden := sorted(ours & plumbing - theirs):
        raise ToolError(f"the new plumbing would replace {target.path}'s own {', '.join(hidden)}. Rename yours.")


def synced(source: Script, target: Script) -> bytes:
    """The target with the source's tail, in the target's encoding and line endings."""
    real = target.path.resolve()
    if real.name == "script.py" and real.with_name("config.json").exists():
        raise ToolError(f"{target.path} belongs to a run, which could not resume if it changed. Sync a copy of it.")
    check_fit(source, target)
    banner = target.tail[0]
    ending = banner.removeprefix(banner.rstrip("\r\n")) or "\n"
    try:
        return "".join(target.head + [line + ending for line in bare(source.tail)]).encode(target.encoding)
    except UnicodeEncodeError as error:
        lacking = error.object[error.start]
        raise ToolError(f"{target.path} is in {target.encoding}, which has no {lacking!r}. Save it as UTF-8.") from None


def bare(lines: list[str]) -> list[str]:
    return [line.rstrip("\r\n") for line in lines]


def main(argv: list[str]) -> int:
    args = parse_flags(Flags, sorted(argv, key=lambda word: word == "--check"), "sync")  # it may stand between paths
    source = read_script(args.script)
    neighbours = sorted(args.script.parent.glob("[!.]*.py"))
    paths = args.targets or [path for path in neighbours if re.search(f"^{BANNER}".encode(), path.read_bytes(), re.M)]
    targets = [read_script(path) for path in paths if path.resolve() != args.script.resolve()]
    changes = [(target, synced(source, target)) for target in targets if bare(target.tail) != bare(source.tail)]
    for target, _ in changes:
        if not args.check and not all(os.access(path, os.W_OK) for path in (target.path, target.path.resolve().parent)):
            raise ToolError(f"{target.path} or its folder is read-only. Make it writable, or sync a copy.")

    for target, content in changes:
        if not args.check:
            write_whole(target.path, content)
    shown: list[list[str]] = []  # old tails, so that the same edit to several files appears once
    for target, _ in changes:
        if target.tail not in shown:
            shown.append(target.tail)
            old, new = bare(target.head + target.tail), bare(target.head + source.tail)
            print(*difflib.unified_diff(old, new, str(target.path), str(target.path), lineterm=""), sep="\n")
    names = "".join(f"\n  {target.path}" for target, _ in changes)
    print(f"{len(changes)} of {len(targets)} files {'would change' if args.check else 'changed'}.{names}")
    return 1 if args.check and changes else 0


if __name__ == "__main__":
    run_tool(main)
