"The wheel, installed outside the checkout, and the docs' examples run from it."

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [page for pattern in ("*.md", "docs/*.md", "papers/*.md") for page in sorted(ROOT.glob(pattern))]
PAGES_WITH_PYTHON = [page for page in PAGES if "```python" in page.read_text()]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def install_directory(tmp_path_factory):
    "Build the wheel, and return the directory that it is installed in, without its dependencies."
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", directory / "dist", ROOT], check=True
    )
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", directory / "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, *directory.glob("dist/*.whl")], check=True
    )
    return directory / "site"


@pytest.fixture
def run_command(install_directory):
    "Return a function that runs `python` or `wvit` on the installed wheel, and returns its stdout."
    programs = {"python": sys.executable, "wvit": install_directory / "bin/wvit"}

    def run_command(program, *arguments):
        environment = os.environ | {"PYTHONPATH": str(install_directory), "MPLBACKEND": "Agg"}
        return subprocess.check_output([programs[program], *arguments], text=True, env=environment)

    return run_command


def find_code_blocks(text, languages):
    return re.findall(rf"```({languages})\n(.*?)```", text, re.S)


def test_resources_resolve_inside_wheel(run_command, install_directory):
    code = (
        "import wvit.resources as r; print(r.get_resource_path('nbs/experiments/table1.ipynb').resolve(True))"
    )
    assert Path(run_command("python", "-c", code).strip()).is_relative_to(install_directory.resolve())
    assert ROOT / "README.md" in PAGES_WITH_PYTHON


def test_wheel_reproduces_table1(run_command):
    run_command("wvit", "reproduce", "table1", "--set", "seeds=1", "methods=wasserstein")
    assert "Wasserstein" in next(Path("figures").glob("demo*/table1.md")).read_text()


@pytest.mark.parametrize("page", PAGES_WITH_PYTHON, ids=lambda page: page.name)
def test_documented_python_examples_run(run_command, page):
    Path("examples.py").write_text(
        "\n".join(code for _, code in find_code_blocks(page.read_text(), "python"))
    )
    run_command("python", "examples.py")


def test_documented_custom_dataset_and_method_run(run_command):
    page = (ROOT / "docs/reproduce.md").read_text()
    section = page.partition("## Your own data and methods\n")[2].partition("\n## ")[0]
    outputs = []
    for language, code in find_code_blocks(section, "python|sh"):
        if language == "sh":
            outputs.append(run_command(*shlex.split(code)))
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            run_command("python", "-c", code)

    first_output, second_output = outputs
    assert "Imported photos@" in first_output and "Imported" not in second_output
    assert "To do: 1 of 3 runs" in second_output  # the baseline and the pre-training are reused
    table = pd.read_csv(Path(re.search("^table1: (.*)", second_output, re.M)[1]).with_suffix(".csv"))
    accuracy = table.query("metric == 'accuracy'").set_index("method")["value"]
    assert list(accuracy.index) == ["baseline", "focal"]
    assert (accuracy > 70).all()
    assert table["published"].isna().all()


def test_documented_train_command_runs(run_command):
    ((_, command),) = find_code_blocks((ROOT / "docs/training.md").read_text(), "sh")
    assert "epoch 8/8" in run_command(*shlex.split(command))
    assert pd.read_csv("digits-model/history.csv")["accuracy"].iloc[-1] > 0.7


def test_documented_onnx_program_reproduces_predict_without_torch(run_command):
    blocks = [code for _, code in find_code_blocks((ROOT / "docs/export.md").read_text(), "python|sh")]
    command, fit_and_export, program = blocks[:3]
    run_command("python", "-c", fit_and_export.replace('classifier.export_onnx("model.onnx")', ""))
    run_command(*shlex.split(command))
    run_command("wvit", "predict", "model", "photos", "--out", "predictions.csv")
    block_imports = "import sys; sys.modules.update(torch=None, wvit=None)\n"
    print_results = (
        "results = map(classify_image, sys.argv[1:])\n"
        "print(json.dumps([[classes[r['label']], bool(r['refer'])] for r in results]))"
    )
    expected = pd.read_csv("predictions.csv", dtype={"label": str})[::10]
    output = run_command("python", "-c", block_imports + program + print_results, *expected["path"])
    assert json.loads(output.splitlines()[-1]) == expected[["label", "refer"]].to_numpy().tolist()


def test_wheel_contains_weights_under_8_megabytes(install_directory):
    weights = install_directory / "wvit/shipped/weights"
    assert len([*weights.rglob("weights.safetensors")]) == 2 and (weights / "model-card.md").is_file()
    assert sum(path.stat().st_size for path in weights.rglob("*.*")) < 8e6
