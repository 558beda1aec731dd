"The Cerebras and SambaNova integration, as far as it runs without the vendors' packages."

from importlib.util import find_spec
from pathlib import Path

import pytest

from wvit.errors import WvitError
from wvit.study import accelerators


def test_cerebras_worker_directories_include_code_and_data(tmp_path):
    (tmp_path / "data").mkdir()
    directories = accelerators._get_worker_directories()
    python_paths = directories["python_paths"]
    assert any(Path(path, "wvit/study/accelerators.py").is_file() for path in python_paths)
    assert any(Path(path, "timm").is_dir() for path in python_paths)
    assert set(directories["mount_dirs"]) == {*python_paths, str((tmp_path / "data").resolve())}


@pytest.mark.skipif(find_spec("cerebras") is not None, reason="Cerebras's package is installed")
def test_missing_cerebras_package_error_gives_install_command():
    with pytest.raises(WvitError, match=r"not installed.*PYTHON=python3\.11"):
        accelerators.train_on_cerebras("baseline", "demo", {}, "CPU", compare=False, output_directory=None)


def test_export_graph_does_not_overwrite_existing_output(tmp_path):
    (tmp_path / "baseline.json").write_text("existing")
    with pytest.raises(WvitError, match=r"baseline\.json already exists"):
        accelerators.export_graph("baseline", "demo", {}, tmp_path)
    assert (tmp_path / "baseline.json").read_text() == "existing"
