import os

import pytest
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"  # must be set before huggingface_hub is imported
os.environ["WVIT_DEVICE"] = "cpu"  # several tests expect bit-for-bit equality
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    "Run each test in an empty working directory, with an empty run store, data directory and Hub cache."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WVIT_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("WVIT_DATA", str(tmp_path / "data"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))  # for child processes
