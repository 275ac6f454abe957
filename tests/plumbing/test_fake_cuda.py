"""Every script trains, stops and resumes on fake CUDA tensors, which catch a tensor on the wrong device."""

from pathlib import Path

import pytest
from fake_cuda import DeviceError, fake_cuda
from helpers import SCRIPT, config, result, unfinished
from variants import every_script, tiny_args

from benchmark.common.scripts import load_script

ON_GPU = dict(cuda=True, compile=False, total_timesteps=128, run_dir=Path("run"), env_kwargs={"ending": "truncated"})


@every_script
def test_it_trains_and_resumes_on_a_gpu(script, monkeypatch):
    args = tiny_args(script, **ON_GPU)
    with fake_cuda() as gpu:
        unfinished(monkeypatch, args, 1, script)
        run = script.train(args)
    assert gpu.learned_on_gpu and config(run)["device"] == "cuda" and result(run)["eval_returns"] == [5, 5]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Agent(args, spaces).to(device)", "Agent(args, spaces)"),
        ("column.to(run.device)", "column"),
        ("copy.deepcopy(agent).cpu()", "copy.deepcopy(agent)"),
        ("torch.randperm(args.batch_size, device=batch.obs.device)", "torch.randperm(args.batch_size)"),
        ("nn.Buffer(torch.tensor(spaces.bounded).float().flatten())", "torch.tensor(spaces.bounded).float().flatten()"),
        ("torch.Generator()", "torch.Generator(run.device)"),
        ("value.item() for name", "value.detach().numpy() for name"),
        ("carry = gamma * lam * ~done", "carry = gamma * lam * ~done * torch.ones(done.shape)"),
    ],
)
def test_a_planted_mistake_is_caught(right, wrong):
    assert right in SCRIPT.read_text()
    Path("fork.py").write_text(SCRIPT.read_text().replace(right, wrong))
    fork = load_script(Path("fork.py"))
    args = fork.Args(env_id="Pendulum-v1", num_envs=4, num_steps=16, total_timesteps=64, compile=False, num_threads=1)
    with fake_cuda(), pytest.raises(DeviceError):
        fork.train(args)
