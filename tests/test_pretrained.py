"Pretrained timm backbones from the registry, the Hub and local directories."

import hashlib
import json
import shutil
import threading
from dataclasses import asdict, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from huggingface_hub import constants
from timm.models._hub import save_for_hf
from torch.testing import assert_close

from wvit.nn import create_model
from wvit.nn.hub import PretrainedModelError
from wvit.nn.pretrained import TimmBackboneConfig

REGISTRY_NAME = "test_resnet.r160_in1k"
VIT_ARGUMENTS = {"img_size": 32, "depth": 1, "num_classes": 3}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    "Serve `hub.root/<organisation>/<repository>/` as the Hub does, and log each path in `hub.requests`."
    state = SimpleNamespace(root=tmp_path / "server", requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            repository, _, filename = self.path[1:].partition("/resolve/main/")
            path, content, status, error_code = state.root / repository / filename, b"", 200, ""
            if (path.parent / "GATED").exists():
                status, error_code = 401, "GatedRepo"
            elif not path.parent.is_dir():
                status, error_code = 401, "RepoNotFound"
            elif not path.is_file():
                status, error_code = 404, "EntryNotFound"
            else:
                content = path.read_bytes()
            self.send_response(status)
            self.send_header("X-Error-Code", error_code)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        hub_settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in hub_settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def export_model(directory, name="test_vit", safe_serialization=True, **model_args):
    "Write a randomly initialised timm model to `directory` in the Hub's layout, and return it."
    model = timm.create_model(name, **model_args).eval()
    save_for_hf(model, directory, model_args=model_args, safe_serialization=safe_serialization)
    return model


def update_config(directory, **changes):
    path = Path(directory, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(network, timm_model, atol=1e-5):
    images = torch.rand(2, 3, *network.input_transform.size)
    mean, std = (torch.tensor(timm_model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    assert_close(network.eval()(images), timm_model((images - mean) / std), atol=atol, rtol=0)


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_cached_registry_weights_load_without_request(hub, safe_serialization):
    expected = export_model(hub.root / "timm" / REGISTRY_NAME, REGISTRY_NAME, safe_serialization)
    assert_same_logits(TimmBackboneConfig(REGISTRY_NAME, 32).build(1000, download=True), expected)
    assert hub.requests
    hub.requests.clear()
    for _ in range(2):
        assert_same_logits(TimmBackboneConfig(REGISTRY_NAME, 32).build(1000, download=True), expected)
    assert hub.requests == []


def test_hub_model_is_downloaded_once(hub):
    expected = export_model(hub.root / "lab/model", **VIT_ARGUMENTS)
    for expects_requests in (True, False, False):
        hub.requests.clear()
        assert_same_logits(TimmBackboneConfig.from_name("hf-hub:lab/model").build(3, download=True), expected)
        assert bool(hub.requests) == expects_requests


@pytest.mark.parametrize("attention", [None, "wasserstein"])
def test_local_model_matches_timm_at_another_size(attention):
    export_model("model", **VIT_ARGUMENTS)
    expected = timm.create_model("local-dir:model", pretrained=True, img_size=48).eval()
    config = TimmBackboneConfig.from_name("local-dir:model", 48, attention=attention)
    assert_same_logits(config.build(3, download=True), expected, atol=1e-3)


def test_stored_config_builds_without_source_directory_or_its_path(tmp_path):
    expected = export_model(tmp_path / "model", **VIT_ARGUMENTS)
    config = TimmBackboneConfig.from_name(f"local-dir:{tmp_path / 'model'}")
    weights = config.build(3, download=True).state_dict()
    stored = json.dumps(asdict(config.remove_local_path()))
    shutil.rmtree(tmp_path / "model")

    restored = TimmBackboneConfig(**json.loads(stored))
    network = restored.build(3)
    network.load_state_dict(weights)
    assert_same_logits(network, expected)
    assert tmp_path.name not in stored
    assert {restored} == {replace(config, name="local-dir:model")}


@pytest.mark.parametrize("source", ["hf-hub", "local-dir"])
def test_pickled_weights_are_rejected(hub, source):
    export_model(hub.root / "lab/model", safe_serialization=False, **VIT_ARGUMENTS)
    location = "lab/model" if source == "hf-hub" else hub.root / "lab/model"
    with pytest.raises(PretrainedModelError, match=r"has no model\.safetensors"):
        TimmBackboneConfig.from_name(f"{source}:{location}").build(3, download=True)
    assert not any(path.endswith(".bin") for path in hub.requests)


@pytest.mark.parametrize("name", [REGISTRY_NAME, f"hf-hub:timm/{REGISTRY_NAME}"])
def test_gated_repository_error_advises_login(hub, name):
    (hub.root / "timm" / REGISTRY_NAME).mkdir(parents=True)
    (hub.root / "timm" / REGISTRY_NAME / "GATED").touch()
    with pytest.raises(PretrainedModelError, match=r"gated repository.*hf auth login"):
        TimmBackboneConfig.from_name(name).build(3, download=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [("hf-hub:lab/absent", "not found on the Hub"), ("local-dir:absent", "not a directory")],
)
def test_missing_model_error_names_cause(hub, name, message):
    with pytest.raises(PretrainedModelError, match=message):
        TimmBackboneConfig.from_name(name)


@pytest.mark.parametrize("name", [REGISTRY_NAME, "hf-hub:lab/model"])
def test_offline_error_names_cache(hub, monkeypatch, name):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PretrainedModelError, match="not in the Hugging Face cache"):
        TimmBackboneConfig.from_name(name).build(3, download=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_args": {"checkpoint_path": "weights.bin"}}, "reserved names.*checkpoint_path"),
        ({"model_args": {"in_chans": 1}}, "in_chans=1"),
        ({"architecture": "local-dir:other"}, "unknown to timm"),
    ],
)
def test_unsupported_config_is_rejected(changes, message):
    export_model("model", **VIT_ARGUMENTS)
    update_config("model", **changes)
    with pytest.raises(PretrainedModelError, match=message):
        TimmBackboneConfig.from_name("local-dir:model")


@pytest.mark.parametrize("content", ['{"architectures": ["ViTModel"]}', "[]", "{"])
def test_config_in_another_format_is_rejected(content):
    Path("config.json").write_text(content)
    with pytest.raises(PretrainedModelError, match="not in timm's format"):
        TimmBackboneConfig.from_name("local-dir:.")


def test_exported_wvit_model_is_not_replaced_by_shipped_weights():
    model, images = create_model("wvit_micro_patch4_32", 100).eval(), torch.rand(2, 3, 32, 32)
    save_for_hf(model, "model", safe_serialization=True)
    network = TimmBackboneConfig.from_name("local-dir:model").build(100, download=True).eval()
    assert_close(network(images), model(images))
