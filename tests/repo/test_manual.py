"""The README, CONTRIBUTING.md and docs/ agree with each other and with the code. Nothing here trains."""

import contextlib
import dataclasses
import functools
import importlib
import io
import itertools
import json
import re
import shlex
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT

DOCS = ROOT / "docs"
MANUAL = sorted(
    page
    for page in [*DOCS.rglob("*.md"), *DOCS.rglob("*.ipynb")]
    if not {"runs", ".ipynb_checkpoints"} & {*page.relative_to(DOCS).parts}  # left by running the notebook
)
SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("[!_]*.py"))
TOOLS = ["sync", *(path.parent.name for path in ROOT.glob("benchmark/*/__main__.py"))]
OTHER_PROGRAMS_FLAGS = {
    "--node-rank",
    "--master-addr",
    "--master-port",
    "--nnodes",
    "--nproc-per-node",
    "--standalone",
    "--server-side",
}  # of torchrun and kubectl
CLEANRL_PAGE = DOCS / "guides" / "from_cleanrl.md"
CLEANRL_FLAGS = {  # which that page says the scripts do not have
    "--upload-model",
    "--hf-entity",
    "--local-num-envs",
    "--device-ids",
    "--backend",
}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")

every_page = pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.relative_to(ROOT).as_posix()
)


def markdown(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        return "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return text


def prose(page):
    return FENCE.sub("", markdown(page))


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if not re.match("https?://", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def tables(page):
    """Each table as rows of cells, with the header first and without the line below it."""
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield [header, *rows]


def commands(page):
    """The words of each command in the page's shell blocks, and of each Python command in its prose."""
    blocks = [code for language, code in FENCE.findall(markdown(page)) if language == "bash"]
    for block in blocks + re.findall(r"`(python [^`]+)`", prose(page)):
        for command in re.split(r"\n|&&", block.replace("\\\n", " ")):
            yield shlex.split(command, comments=True)


@functools.cache
def script_defaults(script):
    fields = dataclasses.fields(importlib.import_module(f"algos.{script}").Args)
    return {"--" + field.name.replace("_", "-"): field.default for field in fields}


@functools.cache
def flags_of(program):
    """The flags of a script or a tool, with --no-NAME for each boolean."""
    if program in SCRIPTS:
        flags = {*script_defaults(program)}
        booleans = {flag for flag, default in script_defaults(program).items() if isinstance(default, bool | None)}
    else:
        with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit):
            importlib.import_module(f"benchmark.{program}" + ".__main__" * (program != "sync")).main(["--help"])
        options = re.findall(r"^\W*?(--[\w-]+) ?(\{\S*True)?", output.getvalue(), re.MULTILINE)
        flags, booleans = {flag for flag, _ in options}, {flag for flag, is_boolean in options if is_boolean}
    return flags | {flag.replace("--", "--no-") for flag in booleans} | {"--help"}


def unknown_flags(words):
    """The flags that a command gives to one of our scripts or tools, but that it lacks."""
    for at, word in enumerate(words):
        arguments = words[at + 1 :]
        if tool := re.fullmatch(r"benchmark\.(\w+)", word):
            split = arguments.index("--") if "--" in arguments else len(arguments)
            own, passed_on = arguments[:split], arguments[split + 1 :]
            script = ["algos/ppo_continuous.py"]
            for flag in {"--command", "--script"} & {*own}:
                script = shlex.split(own[own.index(flag) + 1])
            return (given_flags(own) - flags_of(tool[1])) | unknown_flags(script + passed_on)
        if script := re.fullmatch(r"algos[./]([a-z0-9_]+)(\.py)?|my_fork\.py", word):
            return given_flags(arguments) - flags_of(script[1] or "ppo_continuous")
    return set()


def given_flags(words):
    return {word.partition("=")[0] for word in words if word.startswith("--")}


def flag_rows(page):
    """The flag and the stated default of each row of the page's tables of flags."""
    for header, *rows in tables(page):
        if header[:2] == ["Flag", "Default"]:
            for flags, defaults, *_ in rows:  # several flags may share a row, and one default
                yield from zip(FLAG.findall(flags), itertools.cycle(defaults.split(", ")))


@every_page
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


@every_page
def test_table_rows_are_as_long_as_their_header(page):
    assert [row for table in tables(page) for row in table if len(row) != len(table[0])] == []


@every_page
def test_commands_use_flags_that_exist(page):
    assert {shlex.join(words): unknown for words in commands(page) if (unknown := unknown_flags(words))} == {}


@every_page
def test_prose_names_flags_that_exist(page):
    known = OTHER_PROGRAMS_FLAGS.union(*map(flags_of, SCRIPTS + TOOLS))
    if page == CLEANRL_PAGE:
        known |= CLEANRL_FLAGS
    assert {*FLAG.findall(" ".join(re.findall("`([^`]+)`", prose(page))))} - known == set()


def test_what_the_cleanrl_page_says_of_the_flags_holds():
    assert CLEANRL_FLAGS.isdisjoint(set().union(*map(flags_of, SCRIPTS)))
    [rows] = [rows for header, *rows in tables(CLEANRL_PAGE) if header == ["Algorithm", "How"]]
    for algorithm, script in {"SAC": "sac_continuous", "DDPG and TD3": "ddpg_continuous", "DQN": "dqn_atari"}.items():
        module = importlib.import_module(f"algos.{script}")
        assert module.parse_args(dict(rows)[algorithm].strip("`").split()) != module.Args()


def test_the_recipe_for_stacking_frames_gives_the_last_positions(monkeypatch):
    monkeypatch.setitem(gym.registry, "Positions-v0", None)  # so that the id is removed afterwards
    del gym.registry["Positions-v0"]
    [recipe] = [code for _, code in FENCE.findall(markdown(DOCS / "guides/wrappers.md")) if "# stacked.py" in code]
    exec(recipe, {})
    stacked, plain = gym.make("Positions-v0", frames=2), gym.make("CartPole-v1")
    stacked.reset(seed=0)
    frames = [plain.reset(seed=0)[0], plain.step(1)[0]]
    assert stacked.step(1)[0].tolist() == [[frame[0], frame[2]] for frame in frames]


def test_the_readme_or_the_index_links_to_every_page():
    index = DOCS / "README.md"
    linked = {path for page in (index, ROOT / "README.md") for path, _ in links(page)}
    assert {*MANUAL, *(DOCS / "algorithms" / f"{script}.md" for script in SCRIPTS)} - linked == set()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_scripts_page_states_its_defaults(script):
    for flag, stated in flag_rows(DOCS / "algorithms" / f"{script}.md"):
        default = script_defaults(script)[flag]
        if isinstance(default, bool | str):
            assert stated.strip("`") == str(default).lower(), flag
        elif default not in (None, dataclasses.MISSING):  # the page says in words what an unset flag amounts to
            assert float(stated.replace(",", "")) == default, flag


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tools_page_lists_its_own_flags(tool):
    assert {flag for flag, _ in flag_rows(DOCS / "tools" / f"{tool}.md")} <= flags_of(tool)


@pytest.mark.parametrize(
    ("command", "unknown"),
    [
        ("python algos/ppo_discrete.py --no-cuda --init-noise 1", "--init-noise"),
        ("torchrun --standalone algos/ppo_atari_multigpu.py --no-num-envs", "--no-num-envs"),
        ("python -m benchmark.run --no-track --gamma 0.9", "--gamma"),
        ("python -m benchmark.run --command 'python -m algos.sac_continuous --tau=1 --td3'", "--td3"),
        ("python -m benchmark.speed --script algos/dqn_atari.py -- --n-step 3 --num-steps 8", "--num-steps"),
    ],
)
def test_a_wrong_flag_is_noticed(command, unknown):
    assert unknown_flags(shlex.split(command)) == {unknown}


def test_a_page_is_read_as_github_reads_it():
    page = Path("page.md").resolve()
    page.write_text(
        "## Weights & Biases\n[a](b.md#c) [d](https://e)\n\n| f | |\n| - | - |\n\n```bash\n# g\nh \\\n i\n```\n"
    )
    assert anchors(page) == {"weights--biases"}
    assert [*links(page)] == [(page.with_name("b.md"), "c")]
    assert [*tables(page)] == [[["f", ""]]]
    assert [words for words in commands(page) if words] == [["h", "i"]]
