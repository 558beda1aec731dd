"Indexing directories, CSV files and parquet files."

import io
import json
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from wvit.data.decoded_dataset import decode_samples
from wvit.data.indexing import build_index
from wvit.data.partition import partition_dataset
from wvit.data.samples import MAX_IMAGES, ColumnSelection, SampleRecord
from wvit.data.sources import DataError
from wvit.study.dataset_import import import_dataset
from wvit.study.store import RunStore

CATS_AND_DOGS = {(label, split): 1 for label in ("cat", "dog") for split in ("train", "test")}


def create_image(seed):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((32, 32))


def write_images(*directories, count=12, root="photos"):
    for directory_index, directory in enumerate(directories):
        Path(root, directory).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            create_image(1000 * directory_index + index).save(Path(root, directory, f"{index}.png"))


def list_samples(source="photos", classes=(), **columns):
    return build_index(Path(source), ColumnSelection(**columns), classes).samples


def get_notes(source="photos", **columns):
    return " ".join(build_index(Path(source), ColumnSelection(**columns)).notes)


def count_samples(source="photos", **options):
    "Count the usable samples by label and split."
    return Counter(
        (sample.label, sample.source_split) for sample in list_samples(source, **options) if sample.source
    )


def list_skipped(source="photos"):
    return [sample.name for sample in list_samples(source) if sample.skip_reason]


def get_groups(source="photos", **columns):
    return {sample.name: sample.group for sample in list_samples(source, **columns) if sample.source}


def partition_source(source="photos", **columns):
    return partition_dataset(decode_samples(list_samples(source, **columns), 16))


def get_name_prefixes(partition, separator):
    samples = partition.dataset.samples
    return {
        split: {samples[row].name.partition(separator)[0] for row in images.indices}
        for split, images in partition.splits.items()
    }


# Directories


def test_split_names_ignore_case_and_class_names_ignore_unicode_form():
    nfc, nfd = "café", unicodedata.normalize("NFD", "café")
    write_images(f"Train/{nfc}", "Train/猫", f"valid/{nfd}", "valid/猫", f"TEST/{nfc}", "TEST/猫")
    create_image(7).save("photos/TEST/unlabelled.png")
    partition = partition_source()
    assert partition.classes == (nfc, "猫")
    expected = {"training": {"Train"}, "tuning": {"valid"}, "conformal": {"valid"}, "test": {"TEST"}}
    assert get_name_prefixes(partition, "/") == expected
    assert [sample.name for sample in partition.dataset.skipped] == ["TEST/unlabelled.png"]


def test_train_can_be_a_class_name():
    write_images("train", "bus", count=1)
    assert count_samples() == {("bus", "train"): 1, ("train", "train"): 1}
    write_images("train/steam", count=1)
    with pytest.raises(DataError, match="a split or a class"):
        list_samples()


def test_skipped_files_have_reasons_and_symlink_cycles_are_ignored():
    write_images("cat", "dog")
    Path("photos/cat/truncated.png").write_bytes(Path("photos/cat/0.png").read_bytes()[:60])
    Path("photos/cat/phone.HEIC").write_bytes(b"not readable")
    Path("photos/cat/dangling.jpg").symlink_to("missing")
    Path("photos/cat/parent").symlink_to("..")
    Path("photos/notes").mkdir()
    skipped = {sample.name for sample in partition_source().dataset.skipped if sample.skip_reason}
    assert skipped == {"cat/truncated.png", "cat/phone.HEIC", "cat/dangling.jpg", "notes/"}


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["cat"], "at least 2 classes, and found 'cat'"),
        (["train/cat", "train/dog", "test/cat", "test/emu"], "'emu' has 0"),
        (["train/cat", "train/dog", "test/Cat"], "'cat' and 'Cat' differ only in case"),
    ],
)
def test_unusable_classes_are_named_in_the_error(directories, message):
    write_images(*directories)
    with pytest.raises(DataError, match=message):
        partition_source()


def test_more_than_max_images_are_refused():
    with pytest.raises(DataError, match="more than 200,000"):
        decode_samples([SampleRecord("a.png", Path("a.png"))] * (MAX_IMAGES + 1), 16)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("seg_train/{}", "seg_test/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("archive/TrainData/{}", "archive/Hold-out/{}"),
        ("train/images/{}", "test/images/{}"),
        ("train/{}/2024", "test/{}/2025"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_directories_are_distinguished_from_classes(train, test):
    write_images(*(template.format(label) for template in (train, test) for label in ("cat", "dog")), count=1)
    assert count_samples() == CATS_AND_DOGS
    assert count_samples(split="none") == {("cat", "train"): 2, ("dog", "train"): 2}


def test_other_directories_beside_the_splits_are_skipped():
    write_images(
        "train/cat", "train/dog", "test/cat", "test/dog", "extra/cat", "extra/dog", "seg_pred", count=1
    )
    assert count_samples() == CATS_AND_DOGS
    assert list_skipped() == ["extra/", "seg_pred/"]


@pytest.mark.parametrize(
    "unlabelled",
    [["val/images"], ["test/unknown"], ["val/images", "test/images"], ["test/a", "test/b"], ["test"]],
)
@pytest.mark.parametrize("classes", [(), ("cat", "dog")])
def test_unlabelled_split_is_skipped_and_named(unlabelled, classes):
    write_images("train/cat", "train/dog", *unlabelled, count=1)
    splits = sorted({directory.partition("/")[0] for directory in unlabelled})
    assert count_samples(classes=classes) == {("cat", "train"): 1, ("dog", "train"): 1}
    assert list_skipped() == [f"{split}/" for split in splits]
    assert f"The split {splits[0]!r} is skipped as unlabelled" in get_notes()


@pytest.mark.parametrize(
    "directories",
    [
        ["train_station", "test_tube", "bus", "beaker", "tram"],
        ["test_positive", "test_negative"],
        ["cat/images", "dog/images"],
        ["cat/tabby", "cat/siamese", "dog/pug", "dog/collie"],
        ["train_station/a", "train_car/b"],
    ],
)
def test_class_directories_may_have_any_name(directories):
    write_images(*directories, count=1)
    assert count_samples() == Counter((directory.partition("/")[0], "train") for directory in directories)


@pytest.mark.parametrize("parents", [("apprentissage", "essai"), ("train", "other"), ("fold1", "fold2")])
def test_parallel_directories_require_the_label_option(parents):
    write_images(*(f"{parent}/{label}" for parent in parents for label in ("cat", "dog")), count=1)
    with pytest.raises(DataError, match=r"a split or a class.*--label folder.*--label subfolder"):
        list_samples()
    assert count_samples(label="folder") == {(parent, "train"): 2 for parent in parents}
    assert count_samples(label="subfolder") == {("cat", "train"): 2, ("dog", "train"): 2}


def test_sole_directory_of_a_saved_class_is_not_a_wrapper():
    write_images("oak/tree1", "oak/tree2", count=1)
    assert count_samples(classes=("elm", "oak")) == {("oak", "train"): 2}


def test_images_are_detected_by_content():
    write_images("cat", "dog", count=1)
    for name in ("a.jpg_large", "no suffix", "b.mpo"):
        create_image(5).save(f"photos/cat/{name}", "JPEG")
    assert count_samples()["cat", "train"] == 4


def test_import_errors_spell_options_as_settings_and_leave_user_text_unchanged():
    write_images("--label a/cat", "--label a/dog", "b/cat", "b/dog", count=1)
    with pytest.raises(DataError, match=r"--label a could be a split.*--set data\.label=folder"):
        import_dataset(Path("photos"), {}, 8, RunStore(Path("store")))


# Subdirectories as groups


@pytest.mark.parametrize(
    "template", ["{0}/{0}{1}", "{0}/{0}{1}/left", "{0}/scans/{0}{1}", "train/{0}/{0}{1}"]
)
def test_subdirectories_below_classes_are_groups(template):
    specimens = [(label, index) for label in ("oak", "elm") for index in range(5)]
    write_images(*(template.format(*specimen) for specimen in specimens), count=2)
    assert Counter(get_groups().values()) == {f"{label}{index}": 2 for label, index in specimens}
    assert "10 subdirectories below the classes" in get_notes()
    assert set(get_groups(group="none").values()) == {""}
    pd.DataFrame(list_samples())[["name", "label"]].set_axis(["path", "label"], axis=1).to_csv("photos/a.csv")
    assert get_groups("photos/a.csv") == get_groups()


def test_subdirectory_in_two_classes_is_one_group():
    write_images(*(f"{label}/patient{index}" for label in ("ill", "well") for index in range(5)), count=1)
    assert Counter(get_groups(label="folder").values()) == {f"patient{index}": 2 for index in range(5)}
    assert get_groups(classes=("ill", "well")) == get_groups(label="folder")


@pytest.mark.parametrize(
    "directories", [["a/x", "a/y", "b/v", "b/w"], [f"{index}/only{index}" for index in range(12)]]
)
def test_too_few_subdirectories_are_pooled(directories):
    write_images(*directories, count=1)
    assert set(get_groups().values()) == {""}
    assert "too few to be groups" in get_notes()


# The Hub's metadata


def write_table(frame, path):
    if path.endswith(".parquet"):
        frame.to_parquet(path)
    elif path.endswith(".jsonl"):
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_flat_splits_take_labels_from_metadata(suffix):
    write_images("train", "test", count=3)
    with pytest.raises(DataError, match="'test' and 'train' look like splits"):
        list_samples()
    for split in ("train", "test"):
        write_table(
            pd.DataFrame({"file_name": ["0.png", "1.png"], "label": ["cat", "dog"]}),
            f"photos/{split}/metadata.{suffix}",
        )
    assert count_samples() == CATS_AND_DOGS
    assert list_skipped() == ["test/2.png", "train/2.png"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("directories", [("batch0/", "batch1/"), ("",)])
def test_metadata_labels_take_precedence_over_directory_names(suffix, directories):
    write_images(*directories, count=2)
    names = [f"{directory}{index}.png" for directory in directories for index in range(2)]
    labels = ["cat", "dog"] * len(directories)
    write_table(pd.DataFrame({"file_name": names, "label": labels}), f"photos/metadata.{suffix}")
    for source in ("photos", f"photos/metadata.{suffix}"):
        assert [(sample.source, sample.label) for sample in list_samples(source)] == [
            (Path("photos", name), label) for name, label in zip(names, labels, strict=True)
        ]


def test_top_level_metadata_takes_splits_from_its_paths():
    write_images("train", "test", count=2)
    rows = [
        f"{split}/{index}.png,{label}"
        for split in ("train", "test")
        for index, label in enumerate(["cat", "dog"])
    ]
    Path("photos/metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    assert count_samples() == count_samples("photos/metadata.csv") == CATS_AND_DOGS


# Tables beside the class directories


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("groups.csv", "path,label,group\ncat/0.png,cat,A\ndog/0.png,dog,B"),
        ("groups.csv", "path,tile\ncat/0.png,A\ndog/0.png,B"),
        ("metadata.csv", "file_name,patient_id\ncat/0.png,A\ndog/0.png,B\ndog/deleted.png,C"),
        ("info.tsv", "File\tSpecimen\nD:\\old\\photos\\cat\\0.png\tA\n/mnt/photos/dog/0.png\tB"),
        ("info.csv", "image_id;class;lesion_id\n0;cat;A\n0;dog;B"),
        ("info.csv", "path,label,group\ncat/0.png,0,A\ndog/0.png,1,B"),
        ("info.jsonl", '{"path": "cat/0.png", "site": "A"}\n{"path": "dog/0.png", "site": "B"}'),
    ],
)
@pytest.mark.parametrize("wrapper", ["", "archive/"])
def test_table_beside_classes_supplies_groups(name, text, wrapper):
    write_images(f"{wrapper}cat", f"{wrapper}dog", count=1)
    Path(f"photos/{wrapper}{name}").write_text(text)
    assert [(sample.label, sample.group) for sample in list_samples()] == [("cat", "A"), ("dog", "B")]
    assert set(get_groups(group="none").values()) == {""}


@pytest.mark.parametrize(
    "tables",
    [
        {"info.csv": "path,set\ncat/0.png,train\ndog/0.png,train\ncat/1.png,test\ndog/1.png,test"},
        {"train.csv": "path\ncat/0.png\ndog/0.png", "test.csv": "path\ncat/1.png\ndog/1.png"},
    ],
)
def test_tables_beside_classes_supply_splits(tables):
    write_images("cat", "dog", count=2)
    for name, text in tables.items():
        Path("photos", name).write_text(text)
    assert count_samples() == CATS_AND_DOGS
    assert count_samples(split="none") == {("cat", "train"): 2, ("dog", "train"): 2}


def test_group_option_selects_a_column_of_the_table_beside_classes():
    write_images("cat", "dog", count=1)
    with pytest.raises(DataError, match=r"No table .* column 'ward'"):
        list_samples(group="ward")
    Path("photos/info.csv").write_text("path,ward\ncat/0.png,A\ndog/0.png,B")
    assert "not used: 'ward'. --group COLUMN" in get_notes()
    assert get_groups(group="ward") == {"cat/0.png": "A", "dog/0.png": "B"}


@pytest.mark.parametrize(
    ("name", "content", "message", "options"),
    [
        (
            "groups.csv",
            b"path,group\ncat/0.png,A",
            "no group for 1 images, such as 'dog/0.png'",
            {"group": "none"},
        ),
        ("groups.csv", b"path,group\nother.png,A", "no group for 2 images", {"group": "none"}),
        ("a.csv", b"image_id,patient\n0,A\n0,B", "no group for 2 images", {"group": "none"}),
        ("groups.csv", b"path,tile,age\ncat/0.png,A,1", "Pass --group COLUMN", {"group": "none"}),
        (
            "a.csv",
            b"path,group\ncat/0.png,A\ncat/0.png,B\ndog/0.png,C",
            "line 3 has the group 'B'",
            {"group": "none"},
        ),
        ("a.csv", b"cat/0.png,A\ndog/0.png,B", "needs a header", {"group": "none"}),
        ("a.csv", b"path,group\ncat/0.png,\xe9\ndog/0.png,B", "CSV UTF-8", {"group": "none"}),
        ("patients.xlsx", b"PK", "CSV UTF-8", {"group": "none"}),
        (
            "a.csv",
            b"path,label\ncat/0.png,pet\ndog/0.png,pet",
            "disagrees with the directory",
            {"label": "folder"},
        ),
    ],
)
def test_unusable_table_beside_classes_is_an_error(name, content, message, options):
    write_images("cat", "dog", count=1)
    Path("photos", name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        list_samples()
    assert count_samples(**options) == {("cat", "train"): 1, ("dog", "train"): 1}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,text\ncat/0.png,a cat on a mat"),
        ("budget.csv", "item,cost\ncamera,100"),
        ("other.csv", "path,group\nemu.png,A"),
        ("predictions.csv", "path,label,prediction_set\ncat/0.png,dog,[]\ndog/0.png,dog,[]"),
    ],
)
def test_unrelated_table_beside_classes_has_no_effect(name, text):
    write_images("cat", "dog", count=1)
    expected = list_samples()
    Path("photos", name).write_text(text)
    assert [sample for sample in list_samples() if sample.source] == expected


# CSV files


def index_csv(content, **options):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(sample.source, sample.label, sample.group) for sample in list_samples("labels.csv", **options)]


@pytest.mark.parametrize(
    "content",
    [
        "path,label,group\nx/a.png,é,1\nx/b.png,None,2",
        "\ufeffsep=;\r\nLabel;Path;Site\r\né;x\\a.png;1\r\n\r\nNone;x\\b.png;2\r\n",
        "file_name\tclass\tpatient_id\t\rx/a.png\te\u0301\t1\t\rx/b.png\tNone\t2\t\r",
        ',"image", "label", "subject",notes\n0,"x/a.png", "é", "1","two\nlines"\n1,x/b.png,None\u00a0,2\n',
        "path,label,group\nx/a.png,é\u200b,1\x00\nx/b.png,\x1b[32mNone\x1b[0m,2",
        "path,label,group\nx/a.png,é,1\npath,label,group\nx/b.png,None,2\n",
    ],
)
def test_csv_dialects_give_equal_records(content):
    assert index_csv(content) == [(Path("x/a.png"), "é", "1"), (Path("x/b.png"), "None", "2")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,cat\nb.png,dog\n", "needs a header"),
        ("", "needs a header"),
        ("path,label\na.png,cat, tabby\n", "line 2 has more cells"),
        ('path,label\na.png,"cat\nb.png,dog\n', "unclosed quote"),
        ("path,label,group\na.png,cat,\n", "line 2 has no group"),
        ("path,label,group\na.png,cat,P1\nb.png,cat,NA\n", "line 3 has no group"),
        ("path,label,split\na.png,cat,later\n", "'later'"),
        ("path,label,label\na.png,cat,dog\n", "could each be the label"),
        ("path,label\na.png,é\n".encode("cp1252"), "CSV UTF-8"),
        ("path,label\na.png,EU\nb.png,NA\n", "NA in line 3 could be a missing value or a class like 'EU'"),
        ("path,label\na.png,08\nb.png,8\n", "'8' and '08' have the same value"),
        ("path,label\na.png,1.1\nb.png,1.10\n", "'1.1' and '1.10' have the same value"),
    ],
)
def test_ambiguous_csv_is_refused_with_the_cause(content, message):
    with pytest.raises(DataError, match=message):
        index_csv(content)


def test_requested_group_column_must_exist():
    with pytest.raises(DataError, match="no column 'ward'"):
        index_csv("path,label\na.png,cat\n", group="ward")


def test_csv_paths_may_omit_suffixes_and_directories():
    write_images("images", "masks", count=3)
    create_image(1).save("photos/images/2.jpg")
    Path("photos/images/0.png").rename("photos/images/1.2.PNG")
    Path("photos/a.csv").write_text("image,label\nimages/1,cat\nimages/1.2,cat\nimages/2,dog\n0.png,dog\n")
    samples = list_samples("photos/a.csv")
    expected = [Path("photos/images/1.png"), Path("photos/images/1.2.PNG"), None, Path("photos/0.png")]
    assert [sample.source for sample in samples] == expected
    assert samples[2].skip_reason == "it could be images/2.jpg or images/2.png"
    Path("photos/masks.csv").write_text("image_id,label\n1,cat\n")
    assert list_samples("photos/masks.csv")[0].source == Path("photos/masks/1.png")


# Label spellings


@pytest.mark.parametrize(
    ("content", "classes", "expected"),
    [
        ("path,label\na,8\nb,9\nc,10\nd,12", ("08", "09", "10", "11"), ["08", "09", "10", "12"]),
        ("path,label\na,1\nb,1.0\nc,2.0", (), ["1", "1", "2.0"]),
        ("path;label\na;1,0\nb;0.0", ("0", "1"), ["1", "0"]),
        ("path,label\na,1\nb,1.0", ("1", "1.0"), ["1", "1.0"]),
        ("path,label\na,TRUE\nb,FALSE", ("False", "True"), ["True", "False"]),
        ("path,label,split\na,08,train\nb,8,test", (), ["08", "08"]),
        ("path,label\na,a\nb,A", (), ["a", "A"]),
        ("path,label\na,cat\nb,NA\nc,#N/A\nd,NaN", (), ["cat", "", "", ""]),
        ("path,label\na,1\nb,NA", ("1", "2"), ["1", ""]),
        ('"path","label"\n"a","EU"\n"b",NA\n"c","NA"', (), ["EU", "", "NA"]),
        ("path,label\na,EU\nb,NA", ("EU", "NA"), ["EU", "NA"]),
        ("path,label\nEU/a,EU\nNA/b,NA", (), ["EU", "NA"]),
    ],
)
def test_labels_are_matched_by_value(content, classes, expected):
    assert [label for _, label, _ in index_csv(content, classes=classes)] == expected


@pytest.mark.parametrize(
    ("label", "classes", "message"),
    [
        ("1", ("001", "01"), "'1' and '001' and '01' have the same value"),
        ("Cat", ("cat", "dog"), "only in case"),
    ],
)
def test_ambiguous_match_with_saved_classes_is_refused(label, classes, message):
    with pytest.raises(DataError, match=message):
        index_csv(f"path,label\na,{label}", classes=classes)


# Columns of CSV and parquet files


@pytest.fixture(params=["table.csv", "table.parquet"])
def write_columns(request):
    def write_four_rows(**columns):
        images = (
            {"path": list("abcd")} if request.param.endswith(".csv") else {"image": [b"a", b"b", b"c", b"d"]}
        )
        write_table(pd.DataFrame({"label": ["cat", "dog"] * 2} | columns | images), request.param)
        return request.param

    return write_four_rows


@pytest.mark.parametrize("name", ["specimen", "case_id", "lesion_id", "StudyUID", "Slide No."])
def test_group_column_is_detected_by_name(write_columns, name):
    path = write_columns(**{name: list("wwxy")})
    assert list(get_groups(path).values()) == list("wwxy")
    assert list(get_groups(path, group="none").values()) == [""] * 4


@pytest.mark.parametrize(
    "column",
    [
        *({name: ["train", "train", "test", "test"]} for name in ("set", "subset", "partition", "Menge")),
        {"Usage": ["Training", "Training", "PublicTest", "PrivateTest"]},
        {"is_test": [False, False, True, True]},
        {"is_train": [1, 1, 0, 0]},
        {"is_train": [1.0, 1.0, 0.0, 0.0]},
    ],
)
def test_split_column_is_detected_by_content(write_columns, column):
    path = write_columns(**column)
    assert [sample.source_split for sample in list_samples(path)] == ["train", "train", "test", "test"]
    assert {sample.source_split for sample in list_samples(path, split="none")} == {"train"}


def test_unknown_split_value_is_refused(write_columns):
    with pytest.raises(DataError, match="the split 'later'"):
        list_samples(write_columns(subset=["train", "train", "test", "later"]))


def test_unused_columns_are_reported_with_the_option(write_columns):
    path = write_columns(ward=list("wwxy"), vehicle=["train", "train", "train", "bus"])
    assert {(sample.group, sample.source_split) for sample in list_samples(path)} == {("", "train")}
    assert "not used: 'ward', 'vehicle'. --group COLUMN" in get_notes(path)
    assert list(get_groups(path, group="ward").values()) == list("wwxy")


# Parquet files


def test_parquet_and_directory_give_equal_splits():
    write_images("train/cat", "train/dog", "test/cat", "test/dog")
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["dog", "cat"]}}}})}
    Path("hub/data").mkdir(parents=True)
    for split in ("train", "test"):
        paths = list(Path("photos", split).glob("*/*.png"))
        cells = [{"bytes": b"", "path": None}] + [
            {"bytes": path.read_bytes(), "path": path.name} for path in paths
        ]
        table = pa.table({"img": cells, "label": [-1] + [int(path.parent.name == "cat") for path in paths]})
        pq.write_table(table.replace_schema_metadata(metadata), f"hub/data/{split}-00000-of-00001.parquet")
    expected = partition_source().splits
    for name, images in partition_source("hub").splits.items():
        assert torch.equal(images.images(), expected[name].images())
        assert torch.equal(images.labels, expected[name].labels)
    Path("hub/data/test-00000-of-00001.parquet").write_bytes(b"truncated")
    with pytest.raises(DataError, match="test-00000"):
        list_samples("hub")


def write_parquet(*names):
    Path("hub").mkdir()
    for file_index, name in enumerate(names):
        files = [io.BytesIO() for _ in range(24)]
        for index, file in enumerate(files):
            create_image(100 * file_index + index).save(file, "PNG")
        columns = {"image": [file.getvalue() for file in files], "label": ["cat", "dog"] * 12}
        pq.write_table(pa.table(columns), f"hub/{name}.parquet")


def test_parquet_file_without_a_split_name_is_skipped_beside_train():
    write_parquet("train-0", "eval-0", "challenge-0")
    partition = partition_source("hub")
    expected = {"training": {"train"}, "tuning": {"eval"}, "conformal": {"eval"}, "test": {"train"}}
    assert get_name_prefixes(partition, "-") == expected
    assert [sample.name for sample in partition.dataset.skipped] == ["challenge-0.parquet"]


def test_parquet_shards_are_pooled_and_unnamed_splits_are_refused():
    write_parquet("part-0001-ab", "part-0002-cd")
    assert count_samples("hub") == {("cat", "train"): 24, ("dog", "train"): 24}
    Path("hub/part-0002-cd.parquet").rename("hub/later.parquet")
    with pytest.raises(DataError, match=r"the split of later\.parquet"):
        list_samples("hub")
    assert count_samples("hub", split="none").total() == 48
