"""The built-in image sets, augmentation, and users' folders."""

import shutil
import struct
import urllib.error
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_same_run, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from early_late.config.schema import AugmentConfig, DatasetConfig
from early_late.data import augment, run_data
from early_late.data.holding_out import stratified
from early_late.data.images import folder
from early_late.data.images.decoding import open_image
from early_late.data.splits import Request

FOLDER = ["dataset=folder", "dataset.root=images", "dataset.cache=cache"]


def load_folder(root="images", **options):
    run_data.forget_data()
    return run_data.load_data(DatasetConfig("folder", root=root, cache="cache", **options))


def everything(split):
    requests = [Request(np.arange(len(split)))]
    return next(split.batches(requests, AugmentConfig(), torch.device("cpu")))


def test_fashion14_is_all_of_fashion_mnist():
    data = run_data.load_data(DatasetConfig("fashion14"))
    assert np.bincount(data.train.targets).tolist() == [6000] * 10
    assert np.bincount(data.held_out.targets).tolist() == [1000] * 10
    assert data.train.targets[:5].tolist() == [9, 0, 0, 3, 0]
    assert data.train.mean.item() / 255 == pytest.approx(0.2860, abs=2e-4)  # the published mean
    inputs, _ = everything(data.train)
    assert (inputs.mean().item(), inputs.std().item()) == pytest.approx((0, 1), abs=1e-3)


def test_validation_comes_from_unused_or_held_back_training_images():
    whole = run_data.load_data(DatasetConfig("fashion14"))
    subset = run_data.load_data(
        DatasetConfig("fashion14", evaluate_on="validation", train_size=5000)
    )
    assert torch.equal(subset.held_out.inputs, whole.train.inputs[5000:15000])
    assert subset.held_out.mean.item() == pytest.approx(
        whole.train.inputs[:5000].float().mean().item()
    )
    carved = run_data.load_data(DatasetConfig("fashion14", evaluate_on="validation"))
    assert (len(carved.train), len(carved.held_out)) == (50_000, 10_000)


@given(
    st.lists(st.integers(2, 60), min_size=2, max_size=6), st.floats(0.05, 0.5), st.integers(0, 9)
)
def test_a_split_is_a_stratified_partition(counts, fraction, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    size = int(len(labels) * fraction)
    kept, held = stratified(labels, size, seed)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert len(held) == size
    shares = np.array(counts) * size / len(labels)
    assert np.abs(np.bincount(labels[held], minlength=len(counts)) - shares).max() <= 2
    assert set(labels[kept]) == set(labels)


def test_torchvision_sets_load_from_the_cache_and_a_cut_file_is_refused(refused):
    raw = Path("cache/MNIST/raw")
    raw.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 28, 28), dtype=np.uint8)
    for prefix in ("train", "t10k"):
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 6, 28, 28) + pixels.tobytes()
        )
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 6) + bytes(range(6))
        )
    data = run_data.load_data(DatasetConfig("mnist", cache="cache"))
    assert np.array_equal(data.train.inputs[:, 0], pixels)

    (raw / "train-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 6, 28, 28) + bytes(99))
    run_data.forget_data()
    assert "delete any damaged" in refused("train", "dataset=mnist", "dataset.cache=cache")


def test_cifar_images_get_their_channels_first(monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)

    class Downloaded:
        def __init__(self, *_, **__):
            self.data, self.targets, self.classes = pixels, [0, 1, 0, 1], ["a", "b"]

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", Downloaded)
    data = run_data.load_data(DatasetConfig("cifar10", cache="cache"))
    assert np.array_equal(data.train.inputs[:, 2], pixels[..., 2])


@pytest.mark.parametrize(
    ("name", "file"),
    [("fashion_mnist", "t10k-labels-idx1-ubyte.gz"), ("cifar100", "cifar-100-python.tar.gz")],
)
def test_a_failed_download_says_which_files_go_where(refused, monkeypatch, name, file):
    def offline(*_, **__):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", offline)
    message = refused("train", f"dataset={name}", "dataset.cache=my cache")
    assert file in message
    assert "my cache" in message


def test_batched_augmentation():
    torch.manual_seed(0)
    images = torch.zeros(400, 1, 16, 16, dtype=torch.uint8)
    images[:, :, 8, 4] = 255
    mean = torch.zeros(1)
    moved = augment.distort(images, AugmentConfig(crop=True, flip=True), mean)
    _, _, rows, columns = moved.nonzero().T
    assert set(rows.tolist()) == set(range(6, 11))
    assert set(columns.tolist()) == {*range(2, 7), *range(9, 14)}
    assert not torch.equal(augment.distort(images, AugmentConfig(randaugment=9), mean), images)
    erased = (augment.erase(torch.zeros(2000, 1, 16, 16), 0.25) != 0).float().mean((1, 2, 3))
    assert (erased > 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert erased.max() < 0.4
    labels = torch.tensor([0, 1])
    for config in (AugmentConfig(mixup=1), AugmentConfig(cutmix=1)):
        mixed, weights = augment.mix(
            labels.float().view(2, 1, 1, 1).repeat(1, 1, 8, 8), labels, config, 2
        )
        torch.testing.assert_close(mixed.mean((1, 2, 3)), weights[:, 1])


@pytest.mark.parametrize("form", ["L", "P", "RGBA", "LA", "CMYK", "16 bits", "float", "rotated"])
def test_every_form_of_a_picture_decodes_alike(form):
    pixels = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
    image, options = Image.fromarray(pixels), {}
    path = Path("image.tiff" if form in ("CMYK", "float") else "image.png")
    if form == "16 bits":
        image = Image.fromarray(pixels.astype(np.uint16) * 257)
    elif form == "float":
        image = Image.fromarray(pixels.astype(np.float32) / 255)
    elif form == "rotated":
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = 6
        image = image.rotate(90, expand=True)
    else:
        image = image.convert(form)
    image.save(path, **options)
    assert np.array_equal(open_image(path, 3), pixels[..., None].repeat(3, 2))


def test_clutter_and_moving_change_nothing_and_an_edit_does():
    write_images("images")
    clean = load_folder()
    shutil.move("images", "moved")
    Path("moved/dark/0.png").rename("moved/dark/0.PNG")
    for name in (
        "dark/._1.png",
        "dark/Thumbs.db",
        "notes.txt",
        ".git/x.png",
        "__MACOSX/dark/1.png",
    ):
        Path("moved", name).parent.mkdir(parents=True, exist_ok=True)
        Path("moved", name).write_text("not an image")
    cluttered = load_folder("moved")
    assert cluttered.fingerprint == clean.fingerprint
    assert "Skipped 1 other files" in cluttered.notes[0]
    Image.new("RGB", (9, 9)).save("moved/dark/1.png")
    assert load_folder("moved").fingerprint != clean.fingerprint


def test_given_splits_are_used_and_a_class_may_be_called_train():
    for split, count in (("Training_set", 6), ("val", 2), ("TEST", 3)):
        write_images(f"images/{split}", count, size=10 * count)
    assert len(load_folder().held_out) == 6
    assert len(load_folder(evaluate_on="validation").held_out) == 4
    write_images("vehicles", 5, ("car", "train"))
    assert load_folder("vehicles").train.classes == ["car", "train"]


def test_streaming_gives_what_the_cache_gives():
    write_images("images")
    streamed, cached = load_folder(stream=True), load_folder(stream=False)
    torch.testing.assert_close(everything(streamed.held_out), everything(cached.held_out))
    again = replace(streamed.train, config=replace(streamed.train.config, workers=0))
    torch.testing.assert_close(everything(again), everything(cached.train))


def test_the_number_of_loader_workers_changes_nothing(run):
    write_images("images")
    options = [
        *FOLDER,
        "dataset.stream=true",
        "model=cnn",
        "epochs=2",
        "batch_size=4",
        "gde.points=2",
    ]
    options += ["augment.crop=true", "augment.randaugment=9", "dataset.channels=1"]
    options += ["dataset.paper_augmentation=true"]
    for workers in (0, 2):
        run("train", *options, f"dataset.workers={workers}", f"output_dir={workers}")
    assert_same_run("0", "2")


@pytest.mark.parametrize("stream", ["true", "false"])
@pytest.mark.parametrize("fault", ["truncated", "empty", "classes differ"])
def test_a_faulty_folder_is_named_before_training(refused, fault, stream):
    write_images("images/train")
    write_images("images/test", classes=("dark", "Light" if fault == "classes differ" else "light"))
    named = "'Light'"
    if fault == "truncated":
        named = "images/train/dark/3.png"
        Path(named).write_bytes(Path(named).read_bytes()[:200])
    if fault == "empty":
        named = "images/test/dark"
        for path in Path(named).iterdir():
            path.unlink()
    assert named in refused("train", *FOLDER, f"dataset.stream={stream}")


@pytest.mark.parametrize(
    ("train", "test", "unlabelled"),
    [
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("train_imgs", "test_imgs", "samples"),
        ("archive/TrainImages", "archive/val2017", "archive/extra"),
        ("train", "val", "test"),
        ("train", "val", "test/test"),
    ],
)
def test_folders_as_they_are_downloaded(train, test, unlabelled):
    write_images(f"images/{train}", 5)
    write_images(f"images/{test}", 2, size=30)
    write_images("images", 3, [unlabelled], size=40)
    data = load_folder()
    assert (data.train.classes, len(data.train), len(data.held_out)) == (["dark", "light"], 10, 4)
    assert f"{test}/. No other is used." in str(data.notes)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train_imgs", "test_imgs"], "one folder for each class"),
        (["fit/a", "fit/b", "eval/a", "eval/b"], "name them train"),
        (["seg_train/a", "seg_train/b", "seg_pred"], "dataset.root="),
        (["train_a/x", "train_a/y", "train_b/x", "train_b/y"], "both train_a/ and train_b/"),
    ],
)
def test_an_unclear_layout_is_refused(refused, folders, message):
    write_images("images", 3, folders)
    assert message in refused("train", *FOLDER)


def test_classes_may_have_the_words_of_splits_in_their_names():
    classes = ["car", "freight_train", "outputs", "test_tube"]
    write_images("images", 3, classes)
    assert load_folder().train.classes == classes


def test_links_are_followed_once():
    write_images("images")
    clean = load_folder().fingerprint
    Path("images/dark/here").symlink_to(".")
    Path("images/dark/up").symlink_to("..")
    Path("images/light").rename("elsewhere")
    Path("images/light").symlink_to("../elsewhere")
    assert load_folder().fingerprint == clean


def test_our_own_output_is_never_data(run):
    write_images(".")
    clean = load_folder(".").fingerprint
    options = [*FOLDER, "dataset.root=.", "epochs=3", "gde.enabled=false"]
    run("train", *options)
    run("train", *options, "output_dir=mine/first")
    run("report", "mine", "output_dir=dark/report")
    assert list(Path("dark/report").glob("*.png"))
    assert load_folder(".").fingerprint == clean


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [("float32", 0, 1), ("int32", 0, 1), ("uint16", 900, 16), ("float32", -1, 0.01)],
)
def test_wide_pixels_are_scaled_by_the_range_of_the_set(stream, dtype, low, step):
    levels = np.random.default_rng(0).integers(50, 200, (8, 6, 6))
    levels[0, 0, 0], levels[1, 0, 0] = 0, 255
    for index, pixels in enumerate(levels):
        for root, values in (
            ("narrow", pixels.astype(np.uint8)),
            ("wide", (low + step * pixels).astype(dtype)),
        ):
            Path(root, "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(Path(root, "ab"[index % 2], f"{index}.tiff"))
    wide, narrow = (load_folder(root, stream=stream) for root in ("wide", "narrow"))
    torch.testing.assert_close(everything(wide.train), everything(narrow.train))


def test_a_damaged_exif_block_is_ignored():
    # It says to turn the picture, and holds a text where the resolution belongs.
    entries = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(
        ">HHI4s", 0x011A, 2, 4, b"abc"
    )
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + entries + bytes(4)
    Image.new("RGB", (8, 4)).save("image.jpg", exif=exif, dpi=(72, 72))
    assert open_image("image.jpg", 3).size == (8, 4)


@pytest.mark.parametrize("length", [0, 50, 500])
def test_a_cut_cache_file_is_rebuilt(length):
    write_images("images")
    clean = load_folder().fingerprint
    for path in Path("cache/folders").iterdir():
        path.write_bytes(path.read_bytes()[:length])
    assert load_folder().fingerprint == clean


def test_the_size_of_a_set_does_not_change_its_augmentation(monkeypatch):
    def augmented(data):
        config = AugmentConfig(crop=True, flip=True, randaugment=5, erase=0.5)
        return next(data.train.batches([Request(np.arange(8), 1)], config, torch.device("cpu")))[0]

    write_images("images")
    small = load_folder()
    monkeypatch.setattr(folder, "MAX_DECODED_BYTES", 100)
    large, papers = load_folder(workers=0), load_folder(workers=0, paper_augmentation=True)
    assert type(large.train) is not type(small.train)
    torch.testing.assert_close(augmented(large), augmented(small))
    assert not torch.allclose(augmented(papers), augmented(small))
    assert papers.fingerprint != large.fingerprint


def test_a_large_folder_is_opened_once_for_all_stages_and_workers(run, monkeypatch):
    write_images("images", 24)
    monkeypatch.setattr("early_late.data.images.folder.MAX_READ_BYTES", 1000)
    opened, open_folder = [], folder._open
    monkeypatch.setattr(folder, "_open", lambda config: opened.append(1) or open_folder(config))
    options = [*FOLDER, "dataset.stream=true", "dataset.split=random", "epochs=2", "study=lr"]
    options += ["study.values=[0.01]", "study.seeds=1", "study.tune_seeds=1", "gde.enabled=false"]
    # A worker has the real limit. Had it opened the folder, it would refuse the data as changed.
    run("sweep", *options, "output_dir=out")
    assert len(opened) == 1
