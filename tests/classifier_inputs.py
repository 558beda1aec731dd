"Inputs for the classifier tests: directories of digits, and tiny timm models that need no download."

import shutil
import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from safetensors.torch import save_file
from timm.models import PretrainedCfg, build_model_with_cfg, eva, register_model, vision_transformer

from wvit.data.sources import load_images

ARCHITECTURES = {
    "wvit_test_vit": (vision_transformer, "VisionTransformer", {"embed_dim": 48}),
    "wvit_test_narrow_vit": (vision_transformer, "VisionTransformer", {"embed_dim": 16, "mlp_ratio": 1}),
    "wvit_test_eva": (eva, "Eva", {"embed_dim": 16, "mlp_ratio": 1, "use_rot_pos_emb": True}),
}
default_cfgs = {}  # read by `register_model`


def register_backbone(name, directory):
    "Register `name` with timm, and write its weights to `directory`. Returns the path of the weights."
    module, class_name, sizes = ARCHITECTURES[name]

    def build_model(pretrained=False, **options):
        options |= sizes | {"patch_size": 4, "depth": 3, "num_heads": 2}
        options["pretrained_filter_fn"] = module.checkpoint_filter_fn  # resizes the position embedding
        return build_model_with_cfg(getattr(module, class_name), name, pretrained, **options)

    path = directory / f"{name}.safetensors"
    config = PretrainedCfg(file=str(path), input_size=(3, 8, 8), fixed_input_size=True, classifier="head")
    default_cfgs.update(timm.models.generate_default_cfgs({name: config}))
    build_model.__name__ = name
    with warnings.catch_warnings(action="ignore"):  # about replacing an earlier test's registration
        register_model(build_model)
    torch.manual_seed(0)
    save_file(timm.create_model(name, img_size=8).state_dict(), path)
    return path


load_digits = cache(lambda split: load_images("digits", split))


def write_digits(directory, split="train", digits=(0, 1, 2), count=60):
    "Write the first `count` images of each of `digits` to `directory/<digit>/`."
    images = load_digits(split)
    rows = torch.cat([(images.labels == digit).nonzero()[:count, 0] for digit in digits])
    with TemporaryDirectory() as staging:  # `write_folder` refuses an existing directory
        shutil.copytree(
            images.select(rows).write_folder(Path(staging, "digits")), directory, dirs_exist_ok=True
        )
    return Path(directory)


def get_labels(table):
    "Return the name of each prediction's parent directory."
    return table["path"].map(lambda path: Path(path).parent.name)


def read_warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning:")]
