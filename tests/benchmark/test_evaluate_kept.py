"""Scoring the policies that --keep-every kept, choosing among them, and their curves in a report."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from fake_runs import write_run
from helpers import result, toy_args
from hypothesis import given, strategies as st

from algos import ppo_continuous as ppo
from benchmark.common.cli import ToolError
from benchmark.common.kept_policies import EVAL_RETURN, KEPT_SCORES, file_digest, pick_policy, read_kept_scores
from benchmark.common.run_directories import FinishedRun, find_run_dirs
from benchmark.evaluate import __main__ as evaluate
from benchmark.evaluate.all_kept import SELECTION_SEED
from benchmark.report import plots
from benchmark.report.evaluations import shared_policies
from benchmark.report.score_tables import curve_table
from benchmark.report.scores import collect_scores

# A policy is a number, which is its return, apart from a bonus on the seed that --all chooses on.
SCRIPT = f"""
class Refusal(ValueError):
    pass

def evaluate(path, *, episodes, seed=None, deterministic, env_kwargs, video):
    with open("calls", "a") as log:
        print(path.name, seed, file=log)
    if path.read_text() == "stop":
        raise KeyboardInterrupt
    if path.read_text() == "bad":
        raise Refusal(f"{{path}} is damaged")
    return [float(path.read_text()) + (seed == {SELECTION_SEED}) - 100 * (not deterministic)] * episodes
"""


def keep(run, step, text):
    path = run / "checkpoints" / f"{step}.pt"
    path.parent.mkdir(exist_ok=True)
    path.write_text(str(text))
    return path


def test_a_step_picks_its_policy():
    run = write_run("run")
    assert pick_policy(run, None, will_wait=True) == run
    with pytest.raises(ToolError, match=r"no checkpoint\.pt in run"):
        pick_policy(run, None)
    with pytest.raises(ToolError, match="trained with --keep-every"):
        pick_policy(run, "1000")
    best = keep(run, "best", 0)
    assert pick_policy(run, "best") == best
    last, _ = (keep(run, name, 0) for name in (1000, 512))
    assert {pick_policy(run, word) for word in ("1000", "1_000", "1e3")} == {last}
    for word in ("500", "512.5", "-1", "inf"):
        with pytest.raises(ToolError, match=r"The nearest steps are 512, 1000\."):
            pick_policy(run, word)
    with pytest.raises(ToolError, match="must be best or a step"):
        pick_policy(run, "../checkpoint")


def test_best_needs_scores_of_the_very_policies_that_are_there():
    run = write_run("my run")
    scores = {100: 1, 200: 7, 300: 7, 400: 3}
    rows = [
        {"global_step": step, "wall_time": 1, EVAL_RETURN: x, "settings": {}, "sha256": file_digest(keep(run, step, x))}
        for step, x in scores.items()
    ]
    with pytest.raises(ToolError, match=r"Run: python -m benchmark\.evaluate 'my run' --all"):
        pick_policy(run, "best")
    (run / KEPT_SCORES).write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert pick_policy(run, "best") == Path("my run/checkpoints/300.pt")
    for step in (500, 400):  # a new one, and a replaced one
        path = keep(run, step, 9)
        with pytest.raises(ToolError, match=f"{step}.pt is newer than the scores"):
            pick_policy(run, "best")
        path.unlink()
    pick_policy(run, "best").unlink()
    with pytest.raises(ToolError, match="step 300, has been deleted"):
        pick_policy(run, "best")
    (run / KEPT_SCORES).write_text("junk")
    with pytest.raises(ToolError, match="is damaged"):
        pick_policy(run, "best")


def kept_run(name, policies, **args):
    run = write_run(name, source=SCRIPT, **args)
    for step, text in policies.items():
        keep(run, step, text)
    return run


def played(*words):
    """Run the tool, and return the policy and the seed of each evaluation that it did not find stored."""
    Path("calls").write_text("")
    assert evaluate.main(list(map(str, words))) == 0
    return Path("calls").read_text().splitlines()


def scores_of(run):
    return {row["global_step"]: row[EVAL_RETURN] for row in read_kept_scores(run)}


def collect():
    return collect_scores(find_run_dirs([Path("runs")]), EVAL_RETURN)


def test_all_scores_a_sweep_on_one_seed_and_the_best_on_another(capsys):
    first = kept_run("runs/1", {250: 1, 500: 8, 1000: 3})
    second = kept_run("runs/2", {500: 2, 1000: 4}, seed=SELECTION_SEED)
    write_run("runs/none")
    on_one_seed = [f"{step}.pt {SELECTION_SEED}" for step in (250, 500, 1000)]
    assert played("--all", "runs") == [*on_one_seed, "500.pt 1", *on_one_seed[1:], f"1000.pt {SELECTION_SEED + 1}"]
    assert (scores_of(first), scores_of(second)) == ({250: 2, 500: 9, 1000: 4}, {500: 3, 1000: 5})
    assert [row["wall_time"] for row in read_kept_scores(first)] == pytest.approx([15, 30, 60])
    assert [(run / "checkpoints/best.pt").read_text() for run in (first, second)] == ["8", "4"]
    printed = capsys.readouterr().out.replace(" ", "")
    assert "|3|500|8.000±0.000|" in printed and "|2|1000|4.000±0.000|" in printed and "nokeptpolicies" in printed

    assert played(second, "--checkpoint", "best") == [f"1000.pt {SELECTION_SEED + 1}"]
    assert played(first, "--checkpoint", "250") == ["250.pt None"]
    assert capsys.readouterr().err == ""
    played(first, "--checkpoint", "best", "--seed", SELECTION_SEED)
    assert "its score there is too high" in capsys.readouterr().err


def test_a_repeat_plays_only_what_has_changed():
    run = kept_run("run", {250: 1, 500: 8})
    assert len(played(run, "--all")) == 3
    run = run.rename("moved")
    assert played(run, "--all") == played(run, "--all", "--env-kwargs={}") == []
    keep(run, 1000, 3), keep(run, 250, 2)
    assert played(run, "--all") == [f"250.pt {SELECTION_SEED}", f"1000.pt {SELECTION_SEED}"]
    for flag in ("--episodes=3", '--env-kwargs={"g": 1}', "--no-deterministic"):
        assert len(played(run, "--all", flag)) == 4
    assert scores_of(run) == {250: -97, 500: -91, 1000: -96}
    assert played(run, "--all", "--seed=5") == ["250.pt 5", "500.pt 5", "1000.pt 5"]
    assert played(run, "--all") == [] and scores_of(run) == {250: 3, 500: 9, 1000: 4}
    (run / "script.py").write_text(SCRIPT + "# edited")
    assert len(played(run, "--all")) == 4


@pytest.mark.parametrize("by_make", [False, True])
def test_an_edit_to_the_environment_is_noticed(by_make, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("kept_ids.py").write_text("import gymnasium as gym\ngym.register('Kept-v0', 'kept_body:A')")
    Path("kept_body.py").write_text("class A: pass")
    made = dict(env_id="benchmark.adapters:PettingZoo-v0", env_kwargs={"make": "kept_body:A"})
    run = kept_run("run", {1000: 1}, **made if by_make else dict(env_id="kept_ids:Kept-v0"))
    assert len(played(run, "--all")) == 2 and played(run, "--all") == []
    for name in ["kept_body.py"] if by_make else ["kept_ids.py", "kept_body.py"]:
        Path(name).write_text(Path(name).read_text() + "\n# edited")
        assert len(played(run, "--all")) == 2
    for name in ("kept_ids", "kept_body"):
        sys.modules.pop(name, None)


def test_the_best_policy_of_training_is_not_destroyed():
    run = kept_run("run", {250: 1, 500: 8, "best": 7}, eval_every=100)
    played(run, "--all"), played(run, "--all")
    assert {path.name: path.read_text() for path in run.glob("checkpoints/best*")} == {
        "best.pt": "8",
        "best-earlier-1.pt": "7",
    }


def test_the_success_rate_is_shown_and_stored(capsys, monkeypatch):
    step = toy_envs.Steps.step
    monkeypatch.setattr(toy_envs.Steps, "step", lambda env, a: (*step(env, a)[:4], {"is_success": env.length == 3}))
    run = ppo.train(toy_args(keep_every=128, eval_env_kwargs={"length": 3}))
    for kwargs, rate in [("{}", 1), ("{}", 1), ('{"length": 4}', 0)]:  # the second time, from the cache
        capsys.readouterr()
        evaluate.main([str(run), "--all", "--episodes=2", "--env-kwargs", kwargs])
        printed = capsys.readouterr().out
        assert printed.count(f"success rate {rate:.0%}") == 2 and f"|{rate:.0%}|" in printed.replace(" ", "")
        assert [row["eval/success_rate"] for row in read_kept_scores(run)] == [rate, rate]


def test_an_interruption_loses_neither_the_old_scores_nor_the_new_episodes():
    run = kept_run("run", {250: 1, 500: 8})
    played(run, "--all")
    stop = keep(run, 1000, "stop")
    with pytest.raises(KeyboardInterrupt):
        played(run, "--all", "--no-deterministic")
    stop.unlink()
    assert scores_of(run) == {250: 2, 500: 9}
    with (run / "checkpoints/played.jsonl").open("a") as cache:
        cache.write('\n{"key": "cut sh')
    assert played(run, "--all", "--no-deterministic") == ["500.pt 1"]
    assert played(run, "--all", "--no-deterministic") == []


def test_a_bad_run_does_not_hold_up_the_others():
    kept_run("runs/1", {1000: "bad"})
    (kept_run("runs/2", {1000: 1}) / "config.json").write_text("[]")
    good = kept_run("runs/3", {1000: 1})
    with pytest.raises(ToolError, match=r"(?s): runs.1.checkpoints.1000\.pt is damaged.*config\.json is missing or"):
        played("runs", "--all")
    assert scores_of(good) == {1000: 2}
    with pytest.raises(ToolError, match="Train with --keep-every"):
        played(write_run("plain"), "--all")


@pytest.mark.parametrize("flags", ["--all --watch", "--all --checkpoint=5", "--all --video=a.gif"])
def test_flags_that_do_not_go_together(flags):
    with pytest.raises(ToolError, match="are for one policy"):
        evaluate.main(["run", *flags.split()])


def test_a_real_run_from_training_to_its_best_policy(capsys):
    run = ppo.train(toy_args(env_id="Pendulum-v1", keep_every=100))
    evaluate.main([str(run), "--all", "--episodes=2"])
    rows = read_kept_scores(run)
    assert [row["global_step"] for row in rows] == [128, 256] and rows[0]["returns"] != rows[1]["returns"]
    assert rows[1]["returns"] == ppo.evaluate(run, episodes=2, seed=SELECTION_SEED) != result(run)["eval_returns"]
    best, other = sorted(rows, key=lambda row: -row[EVAL_RETURN])
    assert best["fresh_returns"] == ppo.evaluate(run / "checkpoints/best.pt", episodes=2)
    capsys.readouterr()
    evaluate.main([str(run), "--checkpoint=best", "--episodes=2"])
    assert f"return {np.mean(best['fresh_returns']):.2f} " in capsys.readouterr().out

    def action(name):
        return ppo.load_policy(run / f"checkpoints/{name}.pt")(np.array([1.0, 0.0, 0.5]))

    assert action("best") == action(best["global_step"]) != action(other["global_step"])


def test_seeds_share_their_steps_in_the_report():
    kept_run("runs/1", {404: 10, 808: 50, 1000: 20}, keep_every=400)
    kept_run("runs/2", {202: 0, 412: 30, 606: 0, 800: 70, 1000: 40}, keep_every=200, seed=2)
    played("runs", "--all")
    scores, [note] = collect()
    assert "since other seeds lack them: 2 kept policies" in note
    assert [(row[3], row[5]) for row in curve_table(scores, EVAL_RETURN).rows] == [
        *[(408, 11), (804, 51), (1000, 21)],
        *[(408, 31), (804, 71), (1000, 41)],
    ]
    figure = plots.draw(scores, EVAL_RETURN, against_time=False)
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[408, 21], [804, 61], [1000, 31]]


@given(st.integers(2, 50), st.integers(1, 80), st.lists(st.randoms(), min_size=1, max_size=4))
def test_runs_that_overshoot_each_multiple_a_little_share_every_policy(interval, count, generators):
    kept = []
    for generator in generators:
        steps = [multiple * interval + generator.randrange(interval) for multiple in range(1, count + 1)]
        kept.append((FinishedRun.model_construct(config={"args": {"keep_every": interval}}, steps=steps[-1]), steps))
    assert shared_policies(kept) == [list(range(count))] * len(kept)


def test_the_report_never_averages_scores_that_are_stale_or_measure_something_else():
    runs = [kept_run(f"runs/{seed}", {1000: 10}, seed=seed) for seed in range(1, 6)]
    played(runs[0], "--all"), played(runs[1], "--all", "--episodes=3"), played(runs[2], "--all", "--no-deterministic")
    played(runs[3], "--all"), keep(runs[3], 1000, 99)
    scores, [stale, unscored, warning] = collect()
    assert {task: [score.value for score in group] for (task, _), group in scores.items()} == {
        "Hopper-v4 (deterministic)": [11, 11],
        "Hopper-v4 (sampled)": [-89],
    }
    assert "1000.pt is newer than the scores" in stale and "have no scores yet" in unscored
    assert "mixes evaluations: 10 episodes" in warning and "; 3 episodes" in warning
