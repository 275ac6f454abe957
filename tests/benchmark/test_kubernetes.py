"""--launcher kubernetes. The test marked `cluster` needs etcd, kube-apiserver, kubectl and openssl on PATH."""

import base64
import contextlib
import json
import re
import secrets
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from helpers import SUPPORT, python, result, rows, start, toy_flags, wait_for

from benchmark.common.cli import ToolError
from benchmark.run import __main__ as run

LAUNCH = ["--launcher", "kubernetes", "--image", "briskrl:test", "--volume-claim", "runs"]
FORK = ["--command", "python 'my fork.py'", "--env-ids", "A", "b/$(HOME)"]


@pytest.fixture(autouse=True)
def fork(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    shutil.copy(SUPPORT / "contract_script.py", "my fork.py")


def write_manifest(*words):
    run.main([*LAUNCH, *words])
    [path] = Path("runs/benchmark").glob("briskrl-*.json")
    return path, *json.loads(path.read_text())["items"]


def pod_command(config_map, job):
    """Mount the ConfigMap as a kubelet would, and return the container's arguments with local folders as volumes."""
    pod = job["spec"]["template"]["spec"]
    [container], volume = pod["containers"], pod["volumes"][0]["configMap"]
    assert volume["name"] == config_map["metadata"]["name"]
    files = {key: text.encode() for key, text in config_map["data"].items()}
    files |= {key: base64.b64decode(text) for key, text in config_map["binaryData"].items()}
    for item in volume["items"]:
        Path("pod/plan", item["path"]).parent.mkdir(parents=True, exist_ok=True)
        Path("pod/plan", item["path"]).write_bytes(files[item["key"]])
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/plan", "/runs"]
    return [f"pod{word}" for word in container["command"][1:]]


def test_each_index_trains_its_own_run_into_the_layout_of_a_local_sweep():
    _, config_map, job = write_manifest(*FORK, "--num-seeds", "2", "--", "--gain", "3")
    run.main([*FORK, "--num-seeds", "2", "--no-track", "--out-dir", "local", "--", "--gain", "3"])
    Path("my fork.py").unlink()
    for index in range(job["spec"]["completions"]):
        assert python(*pod_command(config_map, job), env={"JOB_COMPLETION_INDEX": str(index)}) == (0, "trained\n")
    ours, local = ({p.relative_to(top) for p in Path(top).rglob("result.json")} for top in ("pod/runs", "local"))
    args = [json.loads(path.read_text())["args"] for path in Path("pod").rglob("config.json")]
    assert ours == local and {(a["env_id"], a["seed"], a["gain"], a["num_threads"]) for a in args} == {
        (env_id, seed, 3, 2) for env_id in ("A", "b/$(HOME)") for seed in (1, 2)
    }


@pytest.mark.long
def test_a_retry_resumes():
    flags = toy_flags(env_id=None, run_dir=None, total_timesteps=1280, env_kwargs={"delay": 0.002})
    _, config_map, job = write_manifest("--env-ids", "toy_envs:Steps-v0", "--num-seeds", "1", "--", *flags)
    words, index = pod_command(config_map, job), {"JOB_COMPLETION_INDEX": "0"}
    pod = start(*words, env=index)
    wait_for(lambda: any(log.stat().st_size > 1500 for log in Path("pod").rglob("metrics.jsonl")), pod)
    pod.send_signal(signal.SIGTERM)
    assert pod.wait(10) == 143
    status, output = python(*words, env=index)
    [run_dir] = Path("pod").rglob("seed-1")
    assert status == 0 and re.search(r"steps [1-9][\d,]* to", output) and result(run_dir)["train_return"] == 5
    assert [row["global_step"] for row in rows(run_dir)] == [*range(64, 1281, 64)]


def test_resources_and_the_key_by_reference(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "5" * 40)
    wishes = "--cpus 4 --memory 8G --gpus 1 --workers 2 --retries 5 --wandb-secret wandb"
    path, config_map, job = write_manifest(*FORK, *wishes.split())
    spec, [container] = job["spec"], job["spec"]["template"]["spec"]["containers"]
    amounts = {"cpu": "4", "memory": "8192Mi", "nvidia.com/gpu": "1"}
    assert container["resources"] == {"requests": amounts, "limits": amounts}
    assert [spec[name] for name in ("completions", "parallelism", "backoffLimitPerIndex")] == [6, 2, 5]
    assert container["env"][0]["valueFrom"] == {"secretKeyRef": {"name": "wandb", "key": "WANDB_API_KEY"}}
    assert "--track=True" in config_map["data"]["cells.json"] and key not in path.read_text()
    assert str(Path.cwd()) not in path.read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--launcher", "kubernetes"], "needs --image and --volume-claim"),
        ([*LAUNCH, "--wandb-secret", "5" * 40], "never a key"),
        ([*LAUNCH, "--command", f"env WANDB_API_KEY={'5' * 40} python 'my fork.py'"], "use --wandb-secret"),
        ([*LAUNCH, "--volume-claim", "My_Runs"], "--volume-claim takes an object's name"),
        ([*LAUNCH, "--num-seeds", "5000"], "Launch fewer runs"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(ToolError, match=message) as error:
        run.main([*FORK, *words])
    assert "5" * 40 not in str(error.value) and not Path("runs").exists()


@pytest.fixture
def kubectl():
    """A real API server on loopback, with no nodes."""
    if missing := [name for name in ("etcd", "kube-apiserver", "kubectl", "openssl") if not shutil.which(name)]:
        pytest.skip(f"needs {missing[0]}")
    with contextlib.ExitStack() as stack:
        client, peer, api = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in "123"
        )
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], check=True, capture_output=True)
    Path("tokens.csv").write_text(f"{(token := secrets.token_hex())},test,1,system:masters\n")
    Path("kubeconfig").touch()
    store = f"http://127.0.0.1:{client}"
    servers = [
        f"etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls=http://127.0.0.1:{peer}",
        f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={api} --cert-dir=certs "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens.csv "
        "--service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key "
        "--service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24",
    ]
    options = f"--kubeconfig=kubeconfig --cache-dir=cache --server=https://127.0.0.1:{api} --token={token}"

    def call(*words):
        trust = "--certificate-authority=certs/apiserver.crt"
        return subprocess.run(["kubectl", *options.split(), trust, *map(str, words)], capture_output=True, text=True)

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open("servers.log", "w"))
        for server in servers:
            stack.callback(stack.enter_context(subprocess.Popen(server.split(), stdout=log, stderr=log)).kill)
        deadline = time.monotonic() + 120
        while call("get", "namespace", "default").returncode:
            assert time.monotonic() < deadline, Path("servers.log").read_text()
            time.sleep(1)
        yield call


@pytest.mark.cluster
def test_an_api_server_takes_the_manifest_and_what_it_stores_runs(kubectl):
    flags = toy_flags(env_id=None, run_dir=None)
    ids = ["--env-ids", "Pendulum-v1", "CartPole-v1", "--num-seeds", "1"]  # for two scripts
    path, _, job = write_manifest(*ids, "--gpus", "1", "--wandb-secret", "wandb", "--", *flags)
    for _ in range(2):
        answer = kubectl("apply", "--server-side", "--validate=strict", "-f", path)
        assert answer.returncode == 0 and not answer.stderr, answer.stderr
    stored = json.loads(kubectl("get", "-f", path, "-o", "json").stdout)["items"]
    assert stored[1]["spec"]["completionMode"] == "Indexed" and stored[1]["spec"]["backoffLimitPerIndex"] == 3
    for index in range(stored[1]["spec"]["completions"]):
        status, output = python(*pod_command(*stored), env={"JOB_COMPLETION_INDEX": str(index)})
        assert status == 0, output
    assert [result(run_dir)["global_step"] for run_dir in Path("pod").rglob("seed-1")] == [256, 256]

    job["metadata"]["name"], job["spec"]["completionMode"] = "broken", "NonIndexed"  # the server does check
    Path("broken.json").write_text(json.dumps(job))
    assert "requires indexed completion mode" in kubectl("apply", "-f", "broken.json").stderr
