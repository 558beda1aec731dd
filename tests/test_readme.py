"The README's commands and figures."

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from wvit.cli import main

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text(encoding="utf-8")
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"```sh\n(.*?)```", README, re.S)
    for line in block.splitlines()
]


def read_tables(preset, *names):
    tables = [pd.read_csv(ROOT / "figures" / preset / f"{name}.csv") for name in names]
    return pd.concat(tables).set_index(["method", "dataset", "metric"]).sort_index()


def test_headline_table_matches_committed_tables():
    table = read_tables("workstation", "table1", "table2")
    columns = [("cifar100", metric) for metric in ("accuracy", "nll", "ece")]
    columns += [("cifar100/cifar10", "auroc"), ("cifar100/svhn", "auroc")]
    lines = re.search(r"\| On CIFAR-100 .*?\n\n", README, re.S)[0].strip().splitlines()[2:]
    for method, line in zip(["baseline", "wasserstein", "ensemble"], lines, strict=True):
        for column, cells in zip(columns, line.strip(" |").split(" | ")[1:], strict=True):
            values = table.loc[(method, *column), ["value", "std"]].dropna()
            for cell, value in zip(cells.split(" ± "), values, strict=True):
                assert cell == f"{value:.{len(cell.partition('.')[2])}f}"


def test_gpu_accuracy_matches_committed_table():
    accuracy = read_tables("gpu", "table1").loc[("baseline", "cifar100", "accuracy"), "value"]
    assert f"[gets {accuracy:.1f} %]" in README


def test_control_figures_match_committed_table():
    table = pd.read_csv(ROOT / "figures/workstation/controls.csv")
    table = table.pivot(index=["control", "method"], columns="metric", values="value")
    equal = table.loc["equal compute", "baseline"]
    assert f"reaches {equal['accuracy']:.1f} % and an NLL of {equal['nll']:.2f}" in README
    assert table.query("accuracy > 69.42 and nll < 1.223").index.tolist() == [
        ("equal compute", "baseline"),
        ("strong stem", "baseline"),
        ("strong stem", "wasserstein"),
    ]


@pytest.mark.slow
def test_fit_and_predict_commands_run():
    rng = np.random.default_rng(0)
    for directory, brightness, count in [
        ("photos/dark", 0, 60),
        ("photos/light", 150, 60),
        ("new_photos", 150, 2),
    ]:
        Path(directory).mkdir(parents=True)
        for i in range(count):
            Image.fromarray(rng.integers(brightness, brightness + 100, (32, 32, 3), np.uint8)).save(
                f"{directory}/{i}.png"
            )

    *reproduce, fit, predict = (command[1:] for command in COMMANDS if command[0] == "wvit")
    assert [" ".join(command) for command in reproduce] == [  # which `test_experiments.py` runs
        "reproduce --preset laptop",
        "reproduce table1 table2 table3 table4 table5 variance_signal controls distillation verdicts "
        "--preset workstation",
    ]
    assert main([*fit, "--backbone", "none", "--epochs", "10"]) == 0  # tests download no model
    assert main(predict) == 0
    assert Path("model/report.html").exists()
    assert pd.read_csv("predictions.csv")["label"].tolist() == ["light", "light"]
