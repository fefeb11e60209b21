"""Models in archives, images as inputs, and `opserve convert`."""

import errno
import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

import opserve
from opserve.api import archives
from opserve_service.cli.images import Preparation
from tests.graphs import assert_close, network
from tests.onnx.models import runtimes
from tests.tools.test_cli import IMAGE, opserve_command  # noqa: F401

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 3), "uint8")


@pytest.fixture
def folder(tmp_path):
    (inner := tmp_path / "model" / "export").mkdir(parents=True)
    opserve.save(network(), inner / "net-symbol.json", inner / "net-0000.params")
    (inner.parent / "hyperparams.json").write_text('{"epochs": 3}')
    (clutter := inner.parent / "__MACOSX" / "export").mkdir(parents=True)
    (clutter / "._net-symbol.json").write_bytes(b"\0\5\x16\7")
    return inner.parent


def test_a_folder_stands_for_the_one_model_at_any_depth(folder):
    (folder / "vocab.json").write_text('{"graph": 1, "nodes": 2}')
    shutil.copytree(folder / "export", folder / ".ipynb_checkpoints")
    (folder / "latest").symlink_to("export")
    (folder / "export" / "up").symlink_to("..")
    assert opserve.load(folder).args.keys() == network().args.keys()
    shutil.copytree(folder / "export", folder / "older", symlinks=True)
    with pytest.raises(
        opserve.InvalidGraph, match=r"each of export/net-symbol\.json, older/net-symbol\.json"
    ):
        opserve.load(folder)


def test_an_archive_without_room_to_unpack_is_not_called_damaged(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = shutil.make_archive(folder.parent / "packed", "zip", folder)
    monkeypatch.setattr(shutil, "copyfileobj", full)
    with pytest.raises(OSError, match=r"no room to unpack .* set TMPDIR"):
        opserve.load(path)


@pytest.mark.parametrize(("kind", "name"), [("gztar", "model.tar.gz"), ("zip", "a.mar"), ("zip", "A.ZIP")])
def test_an_archive_stands_for_its_model(folder, kind, name):
    path = shutil.move(shutil.make_archive(folder.parent / "packed", kind, folder), folder.parent / name)
    assert_close([opserve.compile(opserve.load(path))(data=IMAGE)], [opserve.compile(network())(data=IMAGE)])
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(opserve.InvalidGraph, match="cut short"):
        opserve.load(path)


def test_an_archive_stays_in_its_folder_and_its_limits(folder, monkeypatch):
    path = folder.parent / "model.zip"
    for name in "../out", "a/../../out", str(folder / "out"), "..\\out":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, b"")
        with pytest.raises(opserve.InvalidGraph, match="outside its own folder"):
            opserve.load(path)
    with tarfile.open(linked := folder.parent / "linked.tar", "w") as tar:
        link = tarfile.TarInfo("way")
        link.type, link.linkname = tarfile.SYMTYPE, str(folder)
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo("way/out"), io.BytesIO())
    with pytest.raises(opserve.InvalidGraph, match="holds no symbol"):
        opserve.load(linked)
    assert not (folder / "out").exists()
    shutil.copytree(folder / "export", folder / "other")
    with pytest.raises(opserve.OpserveError, match="net-symbol"):
        opserve.load(shutil.make_archive(folder, "zip", folder))
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    with pytest.raises(opserve.TooLarge):
        opserve.load(path)


@pytest.mark.parametrize(
    ("shape", "dtype", "wanted"),
    [
        (None, "float32", PIXELS.transpose(2, 0, 1)[None]),
        (("N", 3, "H", "W"), "float32", PIXELS.transpose(2, 0, 1)[None]),
        ((1, 6, 4, 3), "uint8", PIXELS[None]),
        ((3, 6, 4), "float32", PIXELS.transpose(2, 0, 1)),
    ],
)
def test_an_image_takes_its_inputs_layout_however_it_was_saved(tmp_path, shape, dtype, wanted):
    upright = Image.fromarray(PIXELS)
    (exif := Image.Exif())[0x0112] = 6  # to be shown a quarter turn clockwise
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    upright.convert("RGBA").save(tmp_path / "alpha.png")
    upright.quantize().save(tmp_path / "palette.png")
    for name in "turned.png", "alpha.png", "palette.png":
        got = Preparation().read(tmp_path / name, shape, dtype)
        np.testing.assert_array_equal(got, wanted.astype(dtype), strict=True)


def test_run_prepares_an_image(opserve_command, tmp_path):  # noqa: F811
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    opserve_command("run net photo.png --size 8,5 --mean 1,2,3 --scale 1/255 --bgr -o out.npy")
    resized = np.asarray(Image.fromarray(PIXELS).resize((5, 8), Image.Resampling.BILINEAR))
    data = ((resized[..., ::-1] - [1, 2, 3]) / 255).transpose(2, 0, 1)[None].astype("float32")
    assert_close([np.load(tmp_path / "out.npy")], [opserve.compile(network())(data=data)])
    (tmp_path / "cut.png").write_bytes((tmp_path / "photo.png").read_bytes()[:70])
    assert "not a whole JPEG or PNG" in opserve_command("run net cut.png", status=1)


@pytest.mark.slow
def test_convert_compares_what_it_wrote(opserve_command, tmp_path):  # noqa: F811
    assert "shape" in opserve_command("convert net net.onnx", status=1)
    assert not (tmp_path / "net.onnx").exists()
    assert opserve_command("convert net net.onnx --shape data=N,3,H,W --json")["max_difference"] < 1e-6
    assert_close(runtimes(tmp_path / "net.onnx", {"data": IMAGE}), [opserve.compile(network())(data=IMAGE)])
    opserve_command("optimize net.onnx -o small.onnx --verify")
    assert "BatchNorm" not in opserve_command("inspect small.onnx")
