"Plans, output directories and options of `wvit reproduce`."

import json
import pickle
import re
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest

from wvit.cli import main
from wvit.report.experiment import Experiment
from wvit.study.plans import list_experiments, plan_experiment
from wvit.study.presets import PRESETS
from wvit.study.store import RunStore

ROOT = Path(__file__).parent.parent
PUBLISHED = pd.read_csv(ROOT / "papers/published.csv", keep_default_na=False)
SHORT_SETTINGS = ["seeds=1", "methods=baseline", "pretrain.epochs=0", "finetune.epochs=1"]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def get_modification_times(store_directory):
    return {path: path.stat().st_mtime_ns for path in Path(store_directory).glob("r*/**/*")}  # runs, records


def parse_planned_experiments(stdout):
    return re.findall(r"^(\w+): \d+ runs", stdout, re.M)


@pytest.mark.parametrize(
    "preset_name",
    [name if name == "demo" else pytest.param(name, marks=pytest.mark.slow) for name in PRESETS],
)
def test_dry_run_needs_no_data_and_writes_nothing(preset_name, capsys):
    assert main(["reproduce", "--preset", preset_name, "--dry-run"]) == 0
    stdout = capsys.readouterr().out
    assert parse_planned_experiments(stdout) == [
        *(PRESETS[preset_name].default_experiments or list_experiments())
    ]
    pending_hours, total_hours = re.search(r"Estimate: (\S+) hours to do, of (\S+) in all", stdout).groups()
    assert pending_hours == total_hours
    assert preset_name != "laptop" or 1 < float(total_hours) <= 10
    assert list(Path().iterdir()) == []


def test_default_experiments_apply_only_without_names_and_change_no_directory(monkeypatch, capsys):
    expected_directory = Experiment("table1", "demo", {"seeds": 1}).output_directory
    preset = PRESETS["demo"].model_copy(update={"default_experiments": ("table2", "verdicts")})
    monkeypatch.setitem(PRESETS, "demo", preset)
    assert main(["reproduce", "--dry-run", "--set", "seeds=1"]) == 0
    assert parse_planned_experiments(capsys.readouterr().out) == ["table2", "verdicts"]
    assert main(["reproduce", "table4", "--dry-run"]) == 0
    assert parse_planned_experiments(capsys.readouterr().out) == ["table4"]
    assert Experiment("table1", "demo", {"seeds": 1}).output_directory == expected_directory
    assert Experiment("table1", "demo").output_directory == Path("figures/demo")


def test_paper_preset_plans_the_published_schedule(capsys):
    assert main(["reproduce", "table1", "--preset", "paper", "--dry-run"]) == 0
    stdout = capsys.readouterr().out
    assert stdout.count("pre-train cifar100, dot attention, 300 epochs at batch 1024") == 10
    assert stdout.count("fine-tune cifar10, wasserstein attention, softmax head, 50 epochs") == 5


@pytest.mark.parametrize("name", PUBLISHED["experiment"].unique())
def test_each_published_value_matches_exactly_one_row(name):
    rows = plan_experiment(name, PRESETS["laptop"]) + plan_experiment(name, PRESETS["paper"])
    for line in PUBLISHED[PUBLISHED["experiment"] == name].itertuples():
        row_settings = {
            frozenset(f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.columns.items())
            for row in rows
            if (row.dataset, row.method) == (line.dataset, line.method)
        }
        assert sum(set(line.setting.split()) <= settings for settings in row_settings) == 1, line


def test_planned_evaluations_can_be_sent_to_worker_processes():
    rows = [row for name in list_experiments() for row in plan_experiment(name, PRESETS["demo"])]
    evaluations = [row.evaluations[0] for row in rows]
    assert pickle.loads(pickle.dumps(evaluations)) == evaluations
    assert "wvit.study.plans.audit" in {type(evaluation.evaluator).__module__ for evaluation in evaluations}


@pytest.mark.slow
def test_workers_run_evaluators_that_an_experiment_defines(monkeypatch):
    def fail_in_parent(*_):
        pytest.fail("The parent process ran an evaluator.")

    for class_name in ("CalibrationAuditEvaluator", "OODAuditEvaluator"):
        monkeypatch.setattr(f"wvit.study.plans.audit.{class_name}.__call__", fail_in_parent)
    assert main(["reproduce", "audit", "--jobs", "2", "--set", *SHORT_SETTINGS]) == 0
    (path,) = Path("figures").glob("demo-*/audit.csv")
    assert set(pd.read_csv(path)["metric"]) == {"ece", "ece_faulty", "auroc", "auroc_faulty"}


@pytest.mark.parametrize("output_root", ["figures", "results"])
def test_output_directory_depends_only_on_the_configuration(output_root):
    def get_directory(settings):
        return Experiment("table1", "demo", settings, output_root).output_directory

    directory = get_directory({"methods": "baseline"})
    assert re.fullmatch(rf"{output_root}/demo-[0-9a-f]{{8}}", directory.as_posix())
    assert get_directory({"methods": ["baseline"]}) == directory != get_directory({"methods": "sngp"})
    assert get_directory({}) == get_directory({"seeds": PRESETS["demo"].seeds}) == Path(output_root, "demo")


@pytest.mark.slow
def test_tables_with_and_without_set_do_not_overwrite_each_other(capsys):
    shutil.copytree(ROOT / "figures/laptop/records", "results/laptop/records")
    command = ["reproduce", "table1", "--preset", "laptop", "--out", "results"]
    assert main([*command, "--set", "seeds=1"]) == 0
    (directory,) = Path("results").resolve().glob("laptop-*")
    assert f"table1: {directory / 'table1.md'}" in capsys.readouterr().out
    assert not Path("results/laptop/table1.csv").exists()
    expected_files = read_files(directory)

    assert main(command) == 0
    assert read_files(directory) == expected_files
    assert pd.read_csv(directory / "table1.csv")["seeds"].max() == 1
    assert pd.read_csv("results/laptop/table1.csv")["seeds"].max() == 3
    assert not (RunStore().root / "runs").exists()


@pytest.mark.slow
def test_settings_reach_the_notebook_and_a_rerun_trains_nothing(capsys):
    output_root, store_directory = Path("odd {name} ü"), RunStore().root
    command = ["reproduce", "table1", "--out", str(output_root), "--set", *SHORT_SETTINGS]
    assert main(command) == 0
    (directory,) = output_root.iterdir()
    assert "1 epoch of fine-tuning" in (directory / "table1.md").read_text("utf-8")
    executed_notebook = nbformat.read(store_directory / "notebooks" / directory.name / "table1.ipynb", 4)
    assert any("injected-parameters" in cell.metadata.tags for cell in executed_notebook.cells)

    capsys.readouterr()
    assert main([*command, "--dry-run"]) == 0
    assert capsys.readouterr().out.count("stored") == 1
    expected_files, expected_times = read_files(directory), get_modification_times(store_directory)
    assert main(command) == 0
    assert get_modification_times(store_directory) == expected_times
    assert read_files(directory) == expected_files


@pytest.mark.slow
def test_retrain_replaces_records_and_is_idempotent(monkeypatch):
    command = ["reproduce", "table1", "--set", *SHORT_SETTINGS]
    assert main(command) == 0
    (record_path,) = Path("figures").glob("demo-*/records/*.json")
    table_path = record_path.parent.with_name("table1.csv")
    record, expected_table = json.loads(record_path.read_text()), table_path.read_text()
    record_path.write_text(json.dumps(record | {"metrics": record["metrics"] | {"accuracy": 1.5}}))

    monkeypatch.setenv("WVIT_STORE", "empty-store")
    assert main([*command, "--retrain"]) == 0
    assert table_path.read_text() == expected_table
    assert len(list(Path("empty-store/runs").iterdir())) == 1
    expected_times = get_modification_times("empty-store")
    assert main([*command, "--retrain"]) == 0
    assert get_modification_times("empty-store") == expected_times


def test_pdf_has_no_date_no_version_and_no_bitmap_font():
    experiment, (figure, ax) = Experiment("example"), plt.subplots()
    ax.set_title("λ₁ and ε")
    experiment.write_figure(figure)
    plt.close(figure)
    content = (experiment.output_directory / "example.pdf").read_bytes()
    assert not re.search(rb"CreationDate|Matplotlib|/Type3", content)
