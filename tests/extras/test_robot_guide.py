"""The commands of docs/guides/robot.md, as they are written."""

import importlib
import re
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, ppo, result, rows


@pytest.mark.slow
def test_the_guide_takes_the_arm_to_an_onnx_file_that_succeeds(capsys):
    import onnxruntime

    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/guides/robot.md").read_text(), re.DOTALL)
    train, *tools = (shlex.split(block.replace("\\\n", ""))[2:] for block in blocks)
    run = ppo.train(ppo.parse_args([*train[1:], "--num-threads=1"]))
    log, done = rows(run), result(run)
    assert log[0]["info/level"] == pytest.approx(0.1) and log[-1]["info/level"] > 0.5
    assert done["stopped_early"] and log[-1]["eval/success_rate"] >= 0.98 and done["eval_success_rate"] >= 0.9

    for tool, *words in tools:
        assert importlib.import_module(f"{tool}.__main__").main(words) == 0
    printed = capsys.readouterr().out
    assert int(re.findall(r"200 deterministic episodes, success rate (\d+)%", printed)[0]) >= 90
    assert "steps to target" in printed
    assert Path("figures/curves_steps_eval_success_rate.pdf").read_bytes().startswith(b"%PDF")

    session, env, successes = onnxruntime.InferenceSession("arm.onnx"), gym.make("Arm-v0"), 0
    [entry] = session.get_inputs()
    for seed in range(50):
        obs, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            batch = obs[None].astype(np.float64 if "double" in entry.type else np.float32)
            obs, _, _, is_over, info = env.step(session.run(None, {entry.name: batch})[0][0])
        successes += info["is_success"]
    assert successes >= 45
