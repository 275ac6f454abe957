"""Pin a release: run its code, and store the runs that every later release must open.

    git worktree add ../release COMMIT
    python tests/repo/releases/record.py ../release COMMIT

This writes COMMIT.tar.xz beside this file, where tests/repo/test_release_*.py find it. Commit it, and never record
it again. A new script needs an entry in `record_runs.RUNS`. The archive holds:

    manifest.json   each run's flags and scores
    finished/       run directories
    unfinished/     each script's run as it was when SIGTERM stopped it
    traces/         for each run, observations and the actions that its policy took on them
"""

import argparse
import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from record_runs import RUNS, record_runs
from stored_releases import FOLDER


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a folder that holds the release")
    parser.add_argument("name", help="the release's commit")
    args = parser.parse_args()
    checkout, archive = args.checkout.resolve(), FOLDER.resolve() / f"{args.name}.tar.xz"
    if not (checkout / "algos" / "__init__.py").is_file():
        parser.error(f"{checkout} has no algos/. Pass the root of the release's checkout.")
    if archive.exists():
        parser.error(f"{archive} exists, and a release is recorded only once. Pass another name.")
    if missing := {path.stem for path in checkout.glob("algos/[!_]*.py")} - RUNS.keys():
        parser.error(f"record_runs.RUNS lacks {sorted(missing)}. Add a run of each script.")
    sys.path.insert(0, str(checkout))

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("manifest.json").write_text(json.dumps({"runs": record_runs()}))
        files = [path for path in Path().glob("*/**/*") if path.is_file() and "__pycache__" not in path.parts]
        files.sort(key=lambda path: (path.name, path.parts[1:]))  # like files lie together, and compress together
        for path in [Path("manifest.json"), *files]:
            for folder in (scratch, checkout, sys.prefix):
                assert str(folder).encode() not in path.read_bytes(), f"{path} names {folder}"
        with tarfile.open(archive, "w:xz") as tar:
            for path in [Path("manifest.json"), *files]:
                tar.add(path, filter=anonymous)
    print(f"{archive}: {archive.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
