"The experiment notebooks, and the committed tables that they rebuild."

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from wvit.cli import main
from wvit.study.plans import has_plan, list_experiments, plan_experiment
from wvit.study.presets import PRESETS
from wvit.study.store import RunStore

ROOT = Path(__file__).parent.parent


def read_metric(directory, name, metric):
    return pd.read_csv(Path(directory, f"{name}.csv")).query("metric == @metric").set_index("method")["value"]


@pytest.mark.slow
def test_demo_rebuilds_every_experiment():
    assert main(["reproduce"]) == 0
    directory, preset = Path("figures/demo"), PRESETS["demo"]
    for name in [name for name in list_experiments() if plan_experiment(name, preset) or not has_plan(name)]:
        table = pd.read_csv(directory / f"{name}.csv")
        assert {"dataset", "method", "metric", "value", "std", "seeds", "n", "published"} <= set(table)
        assert np.isfinite(table.query("seeds > 0")["value"]).all()
        assert table["published"].isna().all()
        assert "not evidence" in (directory / f"{name}.md").read_text("utf-8")
        for suffix in ("png", "pdf"):
            assert (directory / f"{name}.{suffix}").exists() or name in ("table5", "audit")

    accuracy = read_metric(directory, "table1", "accuracy")
    assert [*accuracy.index] == [*read_metric(directory, "table3", "mce").index] == [*preset.methods]
    assert (accuracy > 90).all()
    assert (read_metric(directory, "table2", "auroc") > 0.75).all()
    assert set(pd.read_csv(directory / "table2.csv")["dataset"]) == {"digits_0to6/digits_7to9"}
    assert read_metric(directory, "table5", "memory_ratio")["ensemble"].tolist() == [3, 3]
    assert (read_metric(directory, "evidential", "accuracy") > 90).all()
    assert (read_metric(directory, "cam", "cam_spread_clean") > 0).all()
    attack_table = pd.read_csv(directory / "attack.csv").query("metric == 'accuracy'")
    accuracy_by_epsilon = attack_table.groupby("epsilon")["value"].mean()
    assert accuracy_by_epsilon[0] > accuracy_by_epsilon[8] > accuracy_by_epsilon[32]
    assert "no record" not in (directory / "variance.md").read_text("utf-8")
    mflop = read_metric(directory, "variance", "test_mflop")
    assert mflop["deep_plus"] == pytest.approx(mflop["wasserstein_plus"], rel=0.05)

    verdicts = pd.read_csv(directory / "verdicts.csv").set_index("claim")
    claim, nll = verdicts.loc["digits_0to6: lower NLL than Baseline"], read_metric(directory, "table1", "nll")
    assert (claim["value"], claim["against_value"]) == (nll["wasserstein"], nll["baseline"])
    assert claim["low"] < nll["wasserstein"] - nll["baseline"] < claim["high"]
    assert claim["basis"] == "seeds, paired images"
    assert verdicts.loc["Fewer parameters than Deep ensemble", "verdict"] == "holds"
    assert verdicts.loc["The regularisers help", ["seeds", "verdict"]].tolist() == [1, "not tested"]
    assert all(text.startswith("ImageNet") for text in verdicts.query("seeds == 0 and metric.notna()").index)


@pytest.mark.slow
def test_costs_from_different_machines_get_no_ratio_and_no_verdict():
    settings = ["methods=baseline,ensemble,wasserstein", "pretrain.epochs=0.2", "finetune.epochs=0.2"]

    def rebuild_cost_tables():
        assert main(["reproduce", "table5", "verdicts", "--set", *settings]) == 0
        (directory,) = Path("figures").iterdir()
        verdicts = pd.read_csv(directory / "verdicts.csv").set_index("claim")["verdict"]
        return directory, verdicts.filter(regex="^(Less|Fewer)")

    directory, verdicts = rebuild_cost_tables()
    assert set(read_metric(directory, "table5", "time_ratio").index) == {
        "baseline",
        "ensemble",
        "wasserstein",
    }
    assert (verdicts != "not tested").tolist() == [True, True, True]

    for path in (directory / "records").iterdir():
        if "wasserstein attention" in (text := path.read_text()):
            path.write_text(text.replace('"float32"', '"bfloat16"'))
    directory, verdicts = rebuild_cost_tables()
    assert set(read_metric(directory, "table5", "time_ratio").index) == {"baseline", "ensemble"}
    assert verdicts.tolist() == ["holds", "not tested", "not tested"]
    assert re.search("Machine 2 is .* in bfloat16", (directory / "table5.md").read_text("utf-8"))
    assert "different machines" in (directory / "verdicts.md").read_text("utf-8")


def test_committed_laptop_records_match_the_plans():
    preset = PRESETS["laptop"]
    assert {*list_experiments()} - {*preset.default_experiments} == {"mechanism"}
    rows = [row for name in preset.default_experiments for row in plan_experiment(name, preset)]
    expected_digests = {evaluation.digest for row in rows for evaluation in row.evaluations}
    assert {path.stem for path in (ROOT / "figures/laptop/records").iterdir()} == expected_digests


@pytest.mark.slow
@pytest.mark.parametrize("preset_name", ["laptop", "workstation", "gpu"])
def test_committed_tables_rebuild_from_records_alone(preset_name):
    committed, rebuilt = ROOT / "figures" / preset_name, Path("figures", preset_name)
    shutil.copytree(committed / "records", rebuilt / "records")
    names = [path.stem for path in committed.glob("*.md")] if preset_name == "workstation" else []
    assert main(["reproduce", *names, "--preset", preset_name]) == 0
    assert {path.name for path in rebuilt.glob("*.*")} == {path.name for path in committed.glob("*.*")}
    for path in [*committed.glob("*.csv"), *committed.glob("*.md")]:
        assert (rebuilt / path.name).read_text("utf-8") == path.read_text("utf-8")
    assert not (RunStore().root / "runs").exists()


def test_laptop_verdicts_respect_the_sensitivity_controls():
    table = pd.read_csv(ROOT / "figures/laptop/verdicts.csv")
    needs_control = table["claim"].str.contains("than Baseline|than Sinkformer|λ|[Pp]re-training")
    assert needs_control.sum() > 25
    assert set(table[needs_control]["verdict"]) == {"not tested"}
    for _, family in table.dropna(subset="p").groupby("table"):
        assert np.allclose(family["q"], stats.false_discovery_control(family["p"]), atol=1e-4)
    attacks = table[table["setting"].notna() & (table["metric"] == "accuracy")]
    assert (attacks[["value", "against_value"]] > 0).all(axis=None)
    assert attacks.query("dataset == 'imagenet-sample'")["basis"].str.startswith("fixed").all()


def test_each_metric_key_in_the_committed_tables_has_one_meaning():
    def get_methods(name, metric):
        return set(read_metric(ROOT / "figures/laptop", name, metric).index)

    for name in ("table1", "variance"):
        assert "wasserstein_plus" in get_methods(name, "nll_scaled")
        assert "wasserstein_plus" not in get_methods(name, "nll") | get_methods(name, "ece")
    for name in ("table2", "variance"):
        assert get_methods(name, "auroc_combined_with_variance") == get_methods(name, "auroc_variance")
        assert get_methods(name, "auroc_combined").isdisjoint(get_methods(name, "auroc_variance"))
    assert get_methods("variance", "test_ms") and get_methods("evidential", "test_ms_once")
    assert not get_methods("evidential", "test_ms") | get_methods("scaling", "test_ms")


@pytest.mark.slow
def test_papermill_defaults_work_from_any_directory(tmp_path):
    checkout, working_directory = tmp_path / "a checkout", tmp_path / "unrelated"
    for relative_path in ("wvit", "papers", "figures/laptop/records"):
        shutil.copytree(ROOT / relative_path, checkout / relative_path)
    shutil.copy(ROOT / "pyproject.toml", checkout)
    working_directory.mkdir()

    def run_papermill(*arguments):
        command = [sys.executable, "-m", "papermill", list_experiments()["table1"], "out.ipynb", *arguments]
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PYTHONPATH": str(checkout), "PATH": search_path}
        subprocess.run(command, cwd=working_directory, env=environment, check=True)

    run_papermill()
    table_path = "figures/laptop/table1.csv"
    assert (checkout / table_path).read_text() == (ROOT / table_path).read_text()
    assert not RunStore().root.exists()

    run_papermill("-p", "preset", "demo", "-y", "settings: {seeds: 1, methods: baseline, finetune.epochs: 1}")
    assert len(list(checkout.glob("figures/demo-*/table1.csv"))) == 1
    assert len(list(RunStore().root.glob("runs/*"))) == 2
    assert [path.name for path in working_directory.iterdir()] == ["out.ipynb"]
