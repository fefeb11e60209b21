"""What `opserve run` makes of the files that it is given, and the files that it writes."""

import numpy as np
import pytest
from PIL import Image

import opserve
from opserve.base.specs import Spec
from opserve_service.cli.arrays import read_inputs, write_outputs
from opserve_service.cli.images import Preparation
from opserve_service.cli.models import run

COLOURS = np.random.default_rng(0).integers(0, 256, (4, 4, 3), "uint8")
GREY = COLOURS[..., 0]


@pytest.fixture
def fed(tmp_path):
    """What an input of this shape and dtype gets from a file with this picture or array."""

    def feed(content, shape, dtype, **options):
        is_picture = isinstance(content, Image.Image)
        path = tmp_path / ("x.png" if is_picture else "x.npy")
        content.save(path) if is_picture else np.save(path, content)
        return read_inputs([str(path)], {"x": Spec(shape, dtype)}, Preparation(**options))["x"]

    return feed


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_pixels_fit_their_dtype_or_are_refused(fed):
    picture, shape = Image.fromarray(COLOURS), (1, 4, 4, 3)
    same(fed(picture, shape, "int8", mean=[128]), (COLOURS[None] - 128.0).astype("int8"))
    for dtype, options in (
        ("int8", {}),
        ("uint8", {"mean": [128]}),
        ("uint8", {"scale": [1 / 255]}),
        ("bool", {}),
    ):
        with pytest.raises(opserve.InvalidInput, match=f"make the pixels fit {dtype}"):
            fed(picture, shape, dtype, **options)


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        (("N", 4, 4), GREY[None]),
        (("batch_size", "H", "W"), GREY[None]),
        ((None, None, None), GREY[None]),
        ((1, 4, 4), GREY[None]),
        ((4, 4, 1), GREY[..., None]),
        (("N", 1, 4, 4), GREY[None, None]),
        (("N", 4, 4, 3), np.dstack([GREY] * 3)[None]),
        (("C", "H", "W"), np.stack([GREY] * 3)),
        (("N", "H", "W", "channels"), np.dstack([GREY] * 3)[None]),
    ],
)
def test_a_grey_picture_takes_the_inputs_layout(fed, shape, wanted):
    for picture in Image.fromarray(GREY), Image.fromarray(GREY.astype("uint16") * 257):
        same(fed(picture, shape, "float32"), wanted.astype("float32"))


def test_sixteen_bits_are_kept(fed):
    deep = np.uint16([[0, 1, 200, 65535]])
    same(fed(Image.fromarray(deep), ("N", "H", "W"), "uint16"), deep[None])
    same(fed(Image.fromarray(deep), ("N", "H", "W"), "float64"), deep[None] / 257)
    same(fed(Image.fromarray(deep), ("N", "H", "W"), "uint8"), np.uint8([[[0, 0, 1, 255]]]))


def test_what_is_transparent_is_white_unless_the_model_takes_alpha(fed):
    pixels = np.uint8([[[0, 0, 0, 0], [10, 20, 30, 255]]])
    picture = Image.fromarray(pixels)
    for saved in picture, picture.quantize():
        same(fed(saved, ("N", "H", "W", 3), "uint8"), np.uint8([[[[255, 255, 255], [10, 20, 30]]]]))
    same(fed(picture, ("N", "H", "W", 4), "uint8", bgr=True), np.uint8([[[[0, 0, 0, 0], [30, 20, 10, 255]]]]))


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        ([0.1, np.nan], "float32"),
        ([1, 2**24], "float32"),
        ([0, 200], "uint8"),
        ([1.0, 0.0], "bool"),
        ([1j], "complex64"),
    ],
)
def test_an_array_takes_the_inputs_dtype(fed, array, dtype):
    same(fed(np.array(array), None, dtype), np.array(array, dtype))


@pytest.mark.parametrize(
    ("array", "dtype", "problem"),
    [
        ([300], "uint8", "holds 0 to 255"),
        ([0.5], "int64", "0.5 is not a value"),
        ([1e39], "float32", "too large"),
        ([1700000030], "float32", "would round 1700000030"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(fed, array, dtype, problem):
    with pytest.raises(opserve.InvalidInput, match=f"x.npy, as input 'x'.*{problem}"):
        fed(np.array(array), None, dtype)


def test_no_array_is_dropped_or_misnamed(tmp_path):
    np.savez(one := tmp_path / "one.npz", b=[1])
    np.savez(two := tmp_path / "two.npz", a=[1], b=[2])
    wanted = dict.fromkeys("ab", Spec(None, "int64"))
    assert list(read_inputs([f"a={one}"], wanted, Preparation())) == ["a"]
    for items, problem in ([str(one), str(two)], "'b' is given twice"), ([f"a={two}"], "has 2 arrays"):
        with pytest.raises(opserve.InvalidInput, match=problem):
            read_inputs(items, wanted, Preparation())


def test_any_output_can_be_loaded_again(tmp_path):
    outputs = {
        "file": np.float32([1]),
        "allow_pickle": np.array(["é", ""], "T"),
        "a/b": np.array([b"\0x"], object),
    }
    write_outputs(tmp_path / "out.npz", outputs)
    with np.load(tmp_path / "out.npz") as saved:
        assert {k: x.tolist() for k, x in saved.items()} == {k: x.tolist() for k, x in outputs.items()}
    with pytest.raises(opserve.InvalidInput, match="trailing zero bytes"):
        write_outputs(tmp_path / "out.npy", {"y": np.array([b"x\0"], object)})


@pytest.mark.parametrize("name", ["out.npy", "out.npz"])
def test_a_failed_write_keeps_the_file_that_was_there(tmp_path, name):
    resource = pytest.importorskip("resource")
    write_outputs(path := tmp_path / name, {"y": np.ones(3)})
    before, usual = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, usual[1]))
    try:
        with pytest.raises(OSError):
            write_outputs(path, {"y": np.ones(1 << 16)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("declared", "dtype"), [("float32", "float32"), (None, "float64")])
def test_run_converts_only_to_a_dtype_that_the_model_tells(server, client, tmp_path, declared, dtype):
    graph = opserve.Graph()
    graph.outputs = [graph.add("negative", graph.input("x", dtype=declared))]
    opserve.save(graph, tmp_path / "m-symbol.json", tmp_path / "m-0000.params")
    client.put_graph("negated", graph)
    np.save(tmp_path / "x.npy", [0.1])
    for model, url in (str(tmp_path / "m"), None), ("negated", server.url):
        run(model, [str(tmp_path / "x.npy")], tmp_path / "y.npy", url=url)
        same(np.load(tmp_path / "y.npy"), np.array([-0.1], dtype))
