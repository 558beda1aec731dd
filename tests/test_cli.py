"Argument parsing, error messages and exit statuses of the `wvit` command."

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from wvit.cli import main
from wvit.study.store import RunStore

MODEL_DIRECTORY = str(Path(__file__).parent / "formats/classifier-1")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("table9", "Unknown experiment 'table9'. Choose from: table1"),
        ("--preset phone", "Choose from: demo, laptop, workstation, gpu, paper"),
        ("--jobs 0", r"--jobs \(0\)"),
        ("--set epochs=1", "Unknown setting 'epochs'.*finetune.epochs"),
        ("--set model.attention=dot", "Unknown setting"),
        ("--set methods=basline", "Unknown method 'basline'. Choose from: baseline"),
        ("--set datasets=cifar", "'cifar'. Choose from: cifar10"),
        ("--set datasets=svhn", "Unknown split of svhn"),
        ("--set backbone=vgg", "Unknown backbone 'vgg'. Choose from: .*vit"),
        ("table1 --set backbone=cnn", "sinkformer.*attention.*CNN"),
        ("--set poster.pretrained=resnet18,nonesuch", "no pretrained model 'nonesuch'"),
        ("--set seeds=0", "seeds=0: Input should be greater than 0"),
        ("--set seeds=two", "seeds=two: Input should be a valid integer"),
        ("--set finetune.lr=nan", "finetune.lr=nan"),
        ("--set model.heads=5", "model.heads=5.*heads"),
        ("--set method.mc_dropout.dropout_rate=0", "greater than 0"),
        ("--set images.validation=5000", "images.validation=5000.*digits_0to6"),
        ("table1 --preset laptop", "cifar100/cifar100/train-00000-of-00001.parquet is missing"),
    ],
)
def test_reproduce_reports_invalid_arguments_before_training(arguments, expected_message, capsys):
    assert main(["reproduce", *arguments.split()]) == 1
    stderr = capsys.readouterr().err
    assert re.search(expected_message, stderr)
    assert stderr.count("\n") == 1
    assert not RunStore().root.exists()


def test_experiment_name_after_set_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["reproduce", "--set", "seeds=1", "table1"])
    assert "positional arguments go before --set" in capsys.readouterr().err


def test_build_parser_does_not_import_torch():
    code = "import sys, wvit.cli; wvit.cli.build_parser(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_failed_process_ends_with_its_error_message():
    command = [sys.executable, "-m", "wvit", "predict", "missing-model", "photos", "--out", "predictions.csv"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    assert "missing-model" in process.stderr.splitlines()[-1]


@pytest.fixture
def image_path():
    Image.new("RGB", (16, 16), "grey").save("valid.png")
    return "valid.png"


def test_predict_fails_only_if_no_input_is_readable(image_path, capsys):
    Path("corrupt.png").write_bytes(b"not an image")
    assert main(["predict", MODEL_DIRECTORY, "corrupt.png", image_path, "--out", "mixed.csv"]) == 0
    capsys.readouterr()
    assert main(["predict", MODEL_DIRECTORY, "corrupt.png", "--out", "unreadable.csv"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("wvit: ")


@pytest.mark.parametrize(("command", "output_name"), [("predict", "predictions.csv"), ("explain", "maps")])
def test_failed_write_names_the_output_path(image_path, command, output_name, capsys):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))  # a write then fails as on a full disk
    try:
        exit_status = main([command, MODEL_DIRECTORY, image_path, "--out", output_name])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert exit_status == 1
    assert re.fullmatch(rf"wvit: .*{output_name}: File too large\.", capsys.readouterr().err.splitlines()[-1])
    assert not Path(output_name).exists()


def test_reproduce_names_an_unwritable_output_directory_before_training(capsys):
    Path("regular-file").touch()
    assert main(["reproduce", "table1", "--out", "regular-file"]) == 1
    assert "regular-file" in capsys.readouterr().err
    assert not RunStore().root.exists()
