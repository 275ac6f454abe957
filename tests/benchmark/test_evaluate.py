"""benchmark.evaluate, on real runs."""

import json
import threading
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import result, toy_args, unfinished
from PIL import Image, ImageSequence

from algos import ppo_continuous as ppo
from benchmark.common.cli import ToolError
from benchmark.common.run_directories import read_rows
from benchmark.evaluate import __main__ as evaluate
from benchmark.report.scores import collect_scores


def returns(capsys, *words):
    capsys.readouterr()
    assert evaluate.main(list(map(str, words))) == 0
    return [float(x) for x in capsys.readouterr().out.splitlines()[0].split()[1:]]


def test_defaults_repeat_the_final_evaluation_and_options_change_it(capsys):
    run = ppo.train(toy_args(env_id="Pendulum-v1", eval_episodes=3)).rename("moved")
    usual = returns(capsys, run, "--episodes", 3)
    assert usual == pytest.approx(result(run)["eval_returns"], abs=0.006)
    assert not set(usual) & set(returns(capsys, run, "--episodes", 3, "--seed", 9))
    sampled = returns(capsys, run, "--episodes", 3, "--deterministic", "False")
    assert usual != sampled == returns(capsys, run, "--episodes", 3, "--no-deterministic")


def test_unfinished_run_with_other_env_kwargs(capsys, monkeypatch):
    run = unfinished(monkeypatch, toy_args("ns/Toy-v0", run_dir=Path("run")))
    assert returns(capsys, run, "--episodes", 2, "--env-kwargs", '{"length": 8}') == [8, 8]
    with pytest.raises(ToolError, match="takes no 'colour'"):
        evaluate.main(["run", "--env-kwargs", '{"colour": 8}'])


def test_it_uses_the_runs_own_script(capsys):
    script = ppo.train(toy_args()) / "script.py"
    script.write_text(script.read_text() + "\ndef evaluate(run_dir, **options):\n    return [42.0]\n")
    assert returns(capsys, script.parent) == [42]


def test_mp4_and_gif(capsys):
    run = ppo.train(toy_args(env_kwargs=dict(length=6)))
    for name in ("clips/a.mp4", "clips/a.gif"):
        assert returns(capsys, run, "--episodes", 1, "--video", name) == [6]
    with av.open("clips/a.mp4") as container:
        assert container.streams.video[0].frames == 6
    shades = [np.mean(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open("clips/a.gif"))]
    assert shades == pytest.approx([0, 80, 160], abs=4)  # every second frame


@pytest.mark.parametrize("extra", [[], ["--watch"]])
def test_without_a_checkpoint_it_writes_nothing(extra):
    run = ppo.train(toy_args(save_model=False))
    before = set(Path().rglob("*"))
    with pytest.raises(ToolError, match=r"no checkpoint\.pt"):
        evaluate.main([str(run), "--video", "clips/a.gif", *extra])
    assert set(Path().rglob("*")) == before


def test_watch_evaluates_each_checkpoint_until_the_run_finishes(monkeypatch):
    monkeypatch.setattr(evaluate, "POLL_SECONDS", 0.01)
    evaluated, newest = threading.Semaphore(0), evaluate.evaluate_newest
    monkeypatch.setattr(evaluate, "evaluate_newest", lambda *args: (newest(*args), evaluated.release()))
    watcher = threading.Thread(target=evaluate.main, args=(["run", "--watch", "--episodes=2"],), daemon=True)
    watcher.start()  # before the directory exists
    args = toy_args(run_dir=Path("run"))
    for _ in range(2):
        unfinished(monkeypatch, args, iterations=1)
        assert evaluated.acquire(timeout=60)
    ppo.train(args)
    watcher.join(60)
    log = Path("run/evaluations.jsonl")
    assert not watcher.is_alive()
    assert [(row["global_step"], row["returns"]) for row in read_rows(log)] == [(n, [5, 5]) for n in (64, 128, 256)]
    [[score]] = collect_scores([Path("run")], "eval/episodic_return")[0].values()
    assert score.value == 5 and score.curve.steps.tolist() == [64, 128, 256]

    with pytest.raises(ToolError, match="was made with"):
        evaluate.main(["run", "--watch", "--episodes=3"])
    assert [len(json.loads(line)["returns"]) for line in log.read_text().splitlines()] == [2, 2, 2]


def test_an_environment_that_moves_takes_no_file_along(capsys):
    home = Path.cwd()
    script = ppo.train(toy_args(run_dir=Path("run"))) / "script.py"
    Path("elsewhere").mkdir()
    moves = "\nusual = make_vector_env\ndef make_vector_env(*a):\n    os.chdir(ELSEWHERE)\n    return usual(*a)\n"
    script.write_text(script.read_text() + moves.replace("ELSEWHERE", repr(str(home / "elsewhere"))))
    assert evaluate.main(["run", "--watch", "--episodes=1", "--video=clip.mp4"]) == 0
    assert [row["returns"] for row in read_rows(home / "run/evaluations.jsonl")] == [[5]]
    assert (home / "clip.mp4").exists() and not any((home / "elsewhere").iterdir())


def test_other_spaces_are_refused_without_a_traceback():
    run = ppo.train(toy_args(env_id="Hopper-v4", eval_episodes=0))
    with pytest.raises(ToolError, match="changes the spaces that the policy was trained on: obs_size was 11"):
        evaluate.main([str(run), "--env-kwargs", '{"exclude_current_positions_from_observation": false}'])
