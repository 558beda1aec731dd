"`wvit reproduce` under a real MPI launcher."

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from wvit.cli import main
from wvit.study.store import RunStore, read_manifest

pytestmark = pytest.mark.slow

SETTINGS = ["seeds=2", "methods=baseline,searched_ensemble", "finetune.epochs=2", "pretrain.epochs=1"]
COMMAND = ["reproduce", "table1", "--set", *SETTINGS]


def start_mpi_job(rank_count, *arguments):
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(rank_count)]
    return subprocess.Popen(
        [*launcher, sys.executable, "-m", "wvit", *arguments],
        env=os.environ | {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1"},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def read_weight_hashes(store):
    return {path.name: read_manifest(path)["weights_sha256"] for path in store.root.glob("runs/[!.]*")}


def read_table(output_root):
    return next(Path(output_root).glob("demo-*/table1.csv")).read_text()


def test_killed_job_resumes_and_matches_serial_run(monkeypatch, tmp_path):
    job, store = start_mpi_job(3, *COMMAND), RunStore()
    while job.poll() is None and not any(store.root.glob("work/*/0.json")):
        time.sleep(0.01)
    job.terminate()
    job.communicate(timeout=600)
    modification_times = {path: path.stat().st_mtime_ns for path in store.root.glob("runs/[!.]*/*")}
    assert 0 < len(read_weight_hashes(store)) < 5

    job = start_mpi_job(3, *COMMAND)
    output, _ = job.communicate(timeout=600)
    assert job.returncode == 0, output
    assert "trial 0" not in output
    assert "trial 4" in output
    assert output.count("To do:") == 1
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times

    monkeypatch.setenv("WVIT_STORE", str(tmp_path / "serial"))
    serial_command = [sys.executable, "-m", "wvit", *COMMAND, "--out", "serial"]
    subprocess.run(serial_command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    assert read_weight_hashes(RunStore()) == read_weight_hashes(store)
    assert read_table("serial") == read_table("figures")


@pytest.mark.parametrize("rank_count", [1, 2])
def test_failed_job_is_reported_and_other_jobs_complete(rank_count, capsys):
    settings = ["seeds=1", "methods=wasserstein,baseline", "pretrain.lambda0=1e39"]
    command = ["reproduce", "table1", "--set", *settings]
    job = start_mpi_job(rank_count, *command)
    output, _ = job.communicate(timeout=600)
    assert job.returncode == 1
    assert "3 jobs were not done" in output
    assert "not finite" in output
    assert "Traceback" not in output
    assert main([*command, "--dry-run"]) == 0
    assert "To do: 2 of 4 runs, and 1 of 2 evaluations." in capsys.readouterr().out.splitlines()
