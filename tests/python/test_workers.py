"""Launchers, sameness and failures of real processes on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from conftest import ROOT
from headrace._distributed.dense import require_own_devices
from headrace._distributed.gloo import _agree_on_attempt
from helpers import finish, isolated, model_in, one_table, run_python, start, wait_for

pytestmark = pytest.mark.slow

CHECKS = Path(__file__).with_name("on_workers.py")


def passed(output):
    return sorted(map(int, re.findall(r"worker (\d+) of \d+ passed [1-9]", output)))


def workers_of(launcher):
    return list(
        map(int, Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split())
    )


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


@pytest.fixture
def training(clicks):
    data = ["--data", clicks / "train.parquet", "--label", "click"]
    return ["train", *data, "--batch-size", 51, "--epochs", 1]


def test_the_library_on_several_workers(tmp_path):
    for count, flags, shares_memory in [(4, [], "1"), (3, ["--own-group"], "0")]:
        settings = os.environ | {"HEADRACE_SHARED_MEMORY": shares_memory}
        launcher = start("run", "--workers", count, CHECKS, tmp_path, *flags, env=settings)
        output = finish(launcher)
        assert passed(output) == list(range(count))
        print(*sorted(set(re.findall("skipped .*", output))), sep="\n")


def test_the_same_script_under_torchrun(tmp_path):
    command = isolated(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        CHECKS,
        tmp_path,
    )
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert passed(result.stdout) == [0, 1], result.stderr


TWO_HOSTS = """
    set -e
    unshare --net sleep 300 & host=$!
    trap 'kill $host' EXIT
    while [ /proc/$host/ns/net -ef /proc/self/ns/net ]; do sleep 0.01; done
    ip link add wire0 type veth peer name wire1 netns $host
    ip address add 192.0.2.1/24 dev wire0 && ip link set wire0 up
    there="nsenter --net=/proc/$host/ns/net"
    $there sh -c 'ip address add 192.0.2.2/24 dev wire1 && ip link set wire1 up'
    $there ip link set lo up
    python=$1 && shift
    launch="$python -m torch.distributed.run --nnodes 2 --master-addr 192.0.2.1"
    GLOO_SOCKET_IFNAME=wire1 $there $launch --node-rank 1 -m headrace "$@" & second=$!
    GLOO_SOCKET_IFNAME=wire0 $launch --node-rank 0 -m headrace "$@"
    wait $second
"""


def test_two_hosts(training, tmp_path):
    result = subprocess.run(
        isolated(
            "sh", "-c", TWO_HOSTS, "-", sys.executable, *training, "--output", tmp_path / "run"
        ),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert (
        summary_of(tmp_path / "run")["workers"],
        summary_of(tmp_path / "run")["rows_trained"],
    ) == (2, 5000)


def test_ray_train(clicks, tmp_path):
    command = isolated(
        sys.executable, ROOT / "examples/ray_train.py", clicks / "train.parquet", tmp_path / "run"
    )
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | settings
    )
    assert result.returncode == 0, result.stderr
    first, second = summary_of(tmp_path / "run")["history"]
    assert (summary_of(tmp_path / "run")["workers"], second["rows"]) == (2, 10_000)
    assert second["loss"] < first["loss"]


def test_the_same_model_also_after_resuming_on_fewer_workers(cli, clicks, training, tmp_path):
    training += [
        "--checkpoint-every",
        5,
        "--set",
        "training.accumulation=2",
        "training.global_clipnorm=0.3",
        "table.max_rows=100",
        "group=user_id",
    ]
    test, one, many = clicks / "test.parquet", tmp_path / "one", tmp_path / "many"
    cli(*training, "--output", one)
    launcher = start(*training, "--output", many, "--workers", 4)
    wait_for(lambda: list(many.glob("checkpoints/step-*")), launcher)
    launcher.terminate()
    assert "which is saved" in finish(launcher, 1)
    assert "per worker" in finish(start(*training, "--output", many, "--workers", 3, "--resume"))

    summary = summary_of(many)
    assert (summary["workers"], summary["rows_trained"], 0 < summary["resumed_from_step"] < 50) == (
        3,
        5000,
        True,
    )
    assert {name: list(rows) for name, rows in model_in(many)[1].items()} == {
        name: list(rows) for name, rows in model_in(one)[1].items()
    }
    assert [table["evictions"] for table in summary["tables"].values()] == [
        table["evictions"] for table in summary_of(one)["tables"].values()
    ]
    cli("predict", one, "--data", test, "--output", tmp_path / "a")
    finish(
        start(
            "predict",
            many,
            "--data",
            test,
            "--output",
            tmp_path / "b",
            "--workers",
            3,
            "--keep",
            "user_id",
        )
    )
    a, b = (pq.read_table(tmp_path / name) for name in "ab")
    assert b["user_id"].equals(pq.read_table(test)["user_id"])
    np.testing.assert_allclose(a["click_score"], b["click_score"], atol=1e-3)
    alone, together = (
        cli("evaluate", many, "--data", test, "--json"),
        finish(start("evaluate", many, "--data", test, "--json", "--workers", 2)),
    )
    assert json.loads(together)["rows"] == 2000
    assert json.loads(together)["metrics"]["click"] == pytest.approx(
        json.loads(alone)["metrics"]["click"], abs=1e-5
    )


def test_killed_workers_resume_by_themselves(training, tmp_path):
    training += ["--workers", 2, "--checkpoint-every", 9, "--set", "model.dropout=0.1"]
    run = tmp_path / "run"
    finish(start(*training, "--output", tmp_path / "whole"))
    launcher = start(*training, "--output", run, "--max-restarts", 2)
    # In mid-save, and then in mid-step.
    for rank, pattern in enumerate([".step-*18.tmp", "step-*5?"]):
        wait_for(lambda: list(run.glob(f"checkpoints/{pattern}")), launcher)  # noqa: B023
        os.kill(workers_of(launcher)[rank], signal.SIGKILL)
    finish(launcher)
    assert summary_of(run)["resumed_from_step"] >= 54
    assert model_in(run) == model_in(tmp_path / "whole")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(signal.SIGSTOP, "waited 15 seconds"), (signal.SIGKILL, "worker 1 was ended by a signal")],
)
def test_a_lost_worker_ends_the_job(training, tmp_path, fault, message):
    launcher = start(
        *training,
        "--output",
        tmp_path,
        "--workers",
        2,
        "--epochs",
        999,
        env=os.environ | {"HEADRACE_TIMEOUT": "15"},
    )
    wait_for(lambda: list(tmp_path.glob("checkpoints/step-*")), launcher)
    workers = workers_of(launcher)
    sockets = {
        os.readlink(path)
        for pid in (launcher.pid, *workers)
        for path in Path(f"/proc/{pid}/fd").iterdir()
        if path.is_socket()
    }
    listening = [
        row[1]
        for kind in ("tcp", "tcp6")
        for row in map(str.split, Path(f"/proc/net/{kind}").read_text().splitlines())
        if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    ]
    os.kill(workers[1], fault)
    assert message in finish(launcher, 1)
    assert not any(Path(f"/proc/{pid}").exists() for pid in workers)
    assert {address.split(":")[0] for address in listening} == {"0100007F"}


def test_the_first_cause_is_all_that_is_shown(tmp_path):
    (tmp_path / "script.py").write_text(
        "import headrace as hr\nhr.metrics.AUC().result()\n1 / (hr.rank() - "
        "1)\nhr.metrics.AUC().result()\n"
    )
    message = finish(start("run", "--workers", 3, tmp_path / "script.py"), 1)
    assert message.startswith("headrace: worker 1 failed:")
    assert (message.count("Traceback"), message.splitlines()[-1]) == (
        1,
        "ZeroDivisionError: division by zero",
    )


@pytest.mark.parametrize(
    ("error", "status", "starts"), [("hr.DataError", 2, 1), ("hr.StoreError", 1, 2)]
)
def test_a_script_is_not_restarted_for_bad_data(cli, tmp_path, error, status, starts):
    script, log = tmp_path / "script.py", tmp_path / "starts"
    script.write_text(f"import headrace as hr\nopen({str(log)!r}, 'a').write('x')\nraise {error}()")
    cli("run", "--max-restarts", 1, script, status=status)
    assert log.read_text() == "x" * starts


def test_a_damaged_file_on_one_worker(clicks, parquet, tmp_path):
    path = parquet(
        pq.read_table(clicks / "train.parquet"), row_group_size=500, write_page_checksum=True
    )
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(4).column(1).data_page_offset + 200] ^= 1
    path.write_bytes(content)
    arguments = [
        "--label",
        "click",
        "--output",
        tmp_path / "run",
        "--workers",
        2,
        "--set",
        "features={user_id: {type: id, hash: false}}",
        "labels.click.positive=1",
    ]
    message = finish(start("train", "--data", path, "--epochs", 1, *arguments), 2)
    assert message.count("\n") == 1
    assert f'{path}, column "user_id"' in message


@pytest.mark.parametrize("has_own_group", [False, True])
def test_a_script_ends_while_gloo_still_holds_tensors(has_own_group):
    code = """
        import atexit, ctypes, os, sys, time
        import numpy as np, torch

        def too_late():
            try:
                transport.start_sum(torch.zeros(1))
            except hr.WorkerError as error:
                print(error)

        atexit.register(too_late)
        import headrace as hr

        @atexit.register
        def leave_threads_waiting_for_the_gil():
            sys.setswitchinterval(1000)
            for _ in range(20):
                transport.start_sum(torch.from_numpy(np.zeros(8, np.float32)))
            ctypes.PyDLL(None).usleep(200_000)

        class ReleasesTheGilDuringShutdown:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        from headrace._distributed.gloo import Connector
        store = torch.distributed.HashStore()
        Connector._find_store = lambda _: store
        if sys.argv[1] == "True":
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        transport = Connector().connect("main")
        sys.modules["kept"] = ReleasesTheGilDuringShutdown()
    """
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert "the program is ending" in run_python(code, has_own_group, env=settings)


def test_an_unreachable_address(training, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {
            "RANK": "1",
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(closed.getsockname()[1]),
            "HEADRACE_TIMEOUT": "0.5",
        }
        assert "Check MASTER_ADDR" in finish(
            start(*training, "--output", tmp_path, env=os.environ | settings), 1
        )


def test_workers_meet_again_in_a_store_that_outlived_them():
    store, attempts = torch.distributed.HashStore(), set()
    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(3) as pool:
            [attempt] = set(pool.map(lambda rank: _agree_on_attempt(store, rank, 3), order))
        attempts.add(attempt)
    assert len(attempts) == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
        {"PMI_SIZE": "2"},
        {"RANK": "0", "WORLD_SIZE": "2"},
    ],
)
def test_tasks_never_train_alone_by_accident(monkeypatch, settings):
    # These alone are a batch script's.
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert hr.world_size() == 1
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hr.ConfigError, match="one of 2 tasks"):
        one_table()
    assert len(hr.Dataset(pa.table({"x": [1, 2]}), 2, rank=1, world_size=2)) == 1
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert hr.world_size() == 1


def test_two_workers_on_one_gpu():
    require_own_devices([["a", "0"], ["b", "0"], ["a", "1"]])
    with pytest.raises(hr.ConfigError, match="workers 0 and 2 both use the GPU 0 of a"):
        require_own_devices([["a", "0"], ["b", "0"], ["a", "0"]])
