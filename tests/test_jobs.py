"`wvit reproduce` with `--jobs` and `--stop-after`."

from pathlib import Path

import pandas as pd
import pytest

from wvit.cli import main
from wvit.study.store import RunStore

SETTINGS = ["seeds=2", "methods=baseline,ensemble,wasserstein", "finetune.epochs=1", "pretrain.epochs=1"]
COMMAND = ["reproduce", "table1", "--set", *SETTINGS]


def count_stored_runs():
    return len(list(RunStore().root.glob("runs/*")))


def read_tables():
    return [pd.read_csv(path) for path in Path("figures").rglob("table1.csv")]


@pytest.mark.parametrize("job_count", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_nothing_is_trained_after_the_deadline(job_count, capsys):
    assert main([*COMMAND, "--stop-after", "1e-6", "--jobs", job_count]) == 0
    assert count_stored_runs() == 0
    assert "Repeat the command" in capsys.readouterr().out


@pytest.mark.slow
def test_stopped_study_tabulates_complete_seeds_and_resumes(monkeypatch, capsys):
    with monkeypatch.context() as patch:  # the deadline passes during the second seed
        patch.setattr("wvit.train.loop.is_deadline_exceeded", lambda: count_stored_runs() >= 6)
        assert main([*COMMAND, "--stop-after", "60"]) == 0
    (table,) = read_tables()
    assert set(table["method"]) == {"baseline", "wasserstein"}
    assert set(table["seeds"]) == {1}
    assert len(list(RunStore().root.glob("work/*/checkpoint.safetensors"))) == 1
    assert "Stopped after 60 minutes" in capsys.readouterr().out

    assert main([*COMMAND, "--jobs", "2"]) == 0
    assert count_stored_runs() == 10
    assert {"baseline", "ensemble", "wasserstein"} in [set(table["method"]) for table in read_tables()]


@pytest.mark.parametrize("option", [["--jobs", "0"], ["--stop-after", "-1"], ["--stop-after", "nan"]])
def test_non_positive_limits_are_rejected(option, capsys):
    assert main([*COMMAND, *option]) == 1
    assert "above 0" in capsys.readouterr().err


@pytest.mark.slow
def test_workers_run_evaluators_that_an_experiment_defines():
    assert main(["reproduce", "audit", "--jobs", "2", "--set", *SETTINGS, "seeds=1"]) == 0
    assert len(pd.read_csv(next(Path("figures").rglob("audit.csv")))) > 0
