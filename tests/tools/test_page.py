"""The web page in Chromium."""

import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import opserve
from tests.graphs import floats, network
from tests.onnx.models import written
from tests.onnx.test_files import DENSE, WEIGHT, with_data_at
from tests.servers import Process, free_port, wait_for
from tests.tools import browsing
from tests.tools.browsing import expect, npy

browser, visit, page = browsing.browser, browsing.visit, browsing.page
MARKUP = "<img src=x onerror=alert(1)>"
SITE = """
from fastapi import FastAPI
from opserve_service import create_app

site = FastAPI()
app = create_app(plugins=["plugin.py"], store="store", workers=1, api_key="read", write_key="write")
site.mount("/ml", app)
"""
PLUGIN = '''
import time
from pathlib import Path

import opserve


@opserve.op(shape="(...)->(...)")
def waits(data, *, progress: opserve.Progress):
    """Take one step of two, and the other once told to."""
    while not Path("go").exists():
        progress(1, 2)
        time.sleep(0.05)
    return data
'''


def test_an_operator_by_keyboard_with_its_address_and_its_code(page):
    page.open("")
    names = page.get_by_role("navigation", name="Operators").get_by_role("link")
    page.field("Search operators").fill("dense")
    expect(names.first).to_contain_text("soft_dense")
    page.field("Search operators").fill("sum")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The axis or axes to reduce")).to_be_visible()
    expect(page.field("data")).not_to_be_empty()
    for _ in range(4):
        page.keyboard.press("Tab")
    page.keyboard.type("1\n")
    page.expect_values("[2, 7]")
    for title, command, printed in (
        ("curl", ["sh", "-c"], "[2.0,7.0]"),
        ("Python", [sys.executable, "-c"], "[2. 7.]"),
    ):
        code = page.get_by_label(f"The call in {title}").text_content()
        assert printed in subprocess.check_output([*command, code], text=True)
    page.open("operators/relu")
    page.go_back()
    page.expect_values("[2, 7]")
    page.reload()
    expect(page.field("axis")).to_have_value("1")


def test_editing_loses_no_click_and_no_input(page):
    page.set_viewport_size({"width": 1280, "height": 1200})
    page.open("operators/FullyConnected")
    page.field("data").fill("np.array([[1., 2], [3, 4]])")
    page.field("weight").fill("1, 0\n1, 1")
    page.field("bias").fill("10 20")
    page.press("Run")
    page.expect_values("[[11, 23], [13, 27]]")
    with page.expect_request_finished(
        lambda request: "sample" in request.url and "True" in request.post_data
    ):
        page.field("no_bias").fill("'True'")  # which takes a field away from above the button
        page.get_by_role("button", name="Run").hover()
        page.mouse.down()
    page.wait_for_timeout(300)
    page.mouse.up()
    page.expect_values("[[1, 3], [3, 7]]")
    page.field("num_hidden").fill("x")
    expect(page.result).to_contain_text("before your last change")
    page.press("Run")
    expect(page.locator("[data-name=num_hidden] [role=alert]")).to_contain_text("must be int")
    page.field("num_hidden").fill("2")
    page.press("Gradients")
    page.expect_values("[[1, 3], [3, 7]]", "[[2, 1], [2, 1]]", "[[4, 6], [4, 6]]")


@pytest.mark.slow
def test_an_error_comes_into_view_on_a_narrow_window(page):
    page.set_viewport_size({"width": 360, "height": 500})
    page.open("operators/Convolution")
    for name, text, problem in ("data", "[[1, 2], [3]]", "same length"), ("kernel", "big", "must be tuple"):
        expect(page.field(name)).not_to_be_empty()
        page.field(name).fill(text)
        page.field("layout").fill("NCHW")
        page.keyboard.press("Enter")
        expect(page.field(name)).to_be_focused()
        expect(page.locator(f"[data-name={name}]").get_by_text(problem)).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_late_reply_stays_with_its_own_operator(page):
    held = []
    page.route("**/ops/relu/forward*", lambda route: held.append(route))
    page.open("operators/relu")
    page.press("Run")
    wait_for(lambda: page.wait_for_timeout(20) or held)
    page.open("operators/abs")
    expect(page.get_by_role("heading", name="abs")).to_be_visible()
    with page.expect_request_finished(lambda request: "forward" in request.url):
        held[0].continue_()
    page.press("Jacobian")
    expect(page.result.locator("figcaption b")).to_have_text(["output", "∂output/∂data"])
    page.go_back()
    page.expect_values("[[1, 0, 3], [0, 5, 6]]")


@pytest.mark.slow
def test_states_seeds_and_text(page):
    page.open("operators/center")
    page.field("data").fill("[[3], [5]]")
    page.field("kwargs").fill("rate='0.5'")
    page.field("Training mode").check()
    page.press("Run")
    page.expect_values("[[2], [4]]", "[2.5]")
    page.open("operators/jitter")
    page.press("Run")
    seed = re.search(r"Seed (\d+)", page.result.get_by_text("Seed").inner_text())[1]
    first = page.result.locator("pre").inner_text()
    page.field("seed").fill(seed)
    page.press("Run")
    page.expect_values(first.replace("\n", ""))
    page.open("operators/count_words")
    page.field("text").fill(f"""["it's here", '{MARKUP}']""")
    page.press("Run")
    page.expect_values("[2, 3]")
    page.open("operators/unzip_text")
    page.press("Run")
    page.expect_values('["hi"]')


@pytest.mark.slow
def test_files_as_users_save_them(page):
    page.open("operators/_copy")
    array = np.arange(6).reshape(2, 3)

    def text(content):
        return {"name": "x.csv", "mimeType": "text/csv", "buffer": content}

    for file in (
        npy(np.asfortranarray(array.astype(">f8"))),
        npy(array, "x.npz", np.savez_compressed),
        text("0,1,2\r\n3,4,5\r\n".encode("utf-8-sig")),
        text("0\t1\t2\n3\t4\t5".encode("utf-16")),
        npy(array.astype("float16")),
    ):
        page.get_by_label("File for data").set_input_files(file)
        page.press("Run")
        page.expect_values("[[0, 1, 2], [3, 4, 5]]")
    np.testing.assert_array_equal(
        np.load(io.BytesIO(page.downloaded("Save .npy"))), array.astype("float16"), strict=True
    )
    page.get_by_label("File for data").set_input_files(npy(array) | {"buffer": npy(array)["buffer"][:-1]})
    expect(page.locator("[data-name=data]")).to_contain_text("cut short")


def test_an_upload_asks_before_it_loses_batching(page, client, tmp_path):
    client.put_graph("batches", network(), batch_size=4)
    opserve.save(network(1), *(files := [tmp_path / "batches-symbol.json", tmp_path / "batches-0000.params"]))
    page.open("models")
    page.upload(*files)
    page.press("Replace")
    expect(page.get_by_role("dialog")).to_contain_text("would inherit batch_size=4")
    page.press("Store without batching")
    expect(page.get_by_text("Stored batches from")).to_be_visible()
    assert client.graph("batches").info().batch_size == 1
    client.delete_graph("batches")


def test_uploading_replaces_nothing_unasked(page, client, tmp_path):
    symbol, early, late = (tmp_path / f"paged-{x}" for x in ("symbol.json", "0002.params", "0010.params"))
    opserve.save(network(1), symbol, early)
    opserve.save(network(2), symbol, late)
    page.open("models")
    page.upload(symbol, early, late)
    expect(page.get_by_role("dialog").get_by_role("combobox")).to_have_value(late.name)
    page.get_by_role("dialog").get_by_role("combobox").select_option(early.name)
    page.press("Upload")
    expect(page.get_by_text(f"Stored paged from {symbol.name} and {early.name}")).to_be_visible()
    page.upload(symbol)
    expect(page.get_by_role("dialog")).to_contain_text("lose its weights")
    page.press("Keep both")
    expect(page.get_by_text("It has no weights")).to_be_visible()
    assert np.array_equal(client.graph("paged").download().args["dense"], network(1).args["dense"])
    page.press("Delete this model")
    page.press("Delete")
    expect(page.get_by_text("Deleted paged-2")).to_be_visible()
    page.upload(symbol, late)
    page.press("Replace")
    expect(page.node("conv")).to_be_visible()
    (tmp_path / "got.onnx").write_bytes(page.downloaded("ONNX"))
    image = floats(1, 3, 5, 5)
    np.testing.assert_allclose(
        *(opserve.compile(x)(data=image) for x in (opserve.load(tmp_path / "got.onnx"), network(2))), 1e-4
    )
    symbol.write_bytes(page.downloaded("MXNet symbol"))
    early.write_bytes(page.downloaded("MXNet params"))
    np.testing.assert_equal(opserve.load(symbol, early).args, network(2).args)


def test_a_model_node_by_node_and_run_on_an_image(page, client):
    graph = network()
    graph.find(["relu_output"])[0].node.name = MARKUP
    client.put_graph("paged", graph)
    page.open("models/paged")
    page.field("data").fill("N, 3, H, 8")
    page.keyboard.press("Enter")
    expect(page.node(MARKUP)).to_contain_text("(N, 4, H - 2, 6)")
    page.node("norm").click()
    page.keyboard.press("ArrowUp")
    panel = page.get_by_role("tabpanel")
    expect(panel).to_contain_text(
        re.compile(rf"kernel\(3, 3\).*\(4, 3, 3, 3\).*{graph.args['bias'][0]!s}", re.S)
    )
    page.reload()
    expect(panel.get_by_role("heading", name="Convolution")).to_be_visible()

    pixels = np.random.default_rng(0).integers(0, 256, (6, 7, 3), "uint8")
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    page.press("Run", "tab")
    page.get_by_label("File for data").set_input_files(
        {"name": "x.png", "mimeType": "image/png", "buffer": buffer.getvalue()}
    )
    page.field("Size").fill("6, 7")
    page.field("Outputs").fill("conv")
    page.press("Run")
    wanted = opserve.compile(graph).run(
        {"data": pixels.transpose(2, 0, 1)[None] / np.float32(255)}, outputs=["conv_output"]
    )
    np.testing.assert_allclose(
        np.load(io.BytesIO(page.downloaded("Save .npy"))), wanted["conv_output"], atol=1e-5
    )
    expect(page.result.get_by_role("row").nth(1)).to_contain_text(re.compile("conv.* ms"))
    assert page.locator("img").count() == 0


def test_passes_have_a_verdict_and_marks(page, client):
    stored = client.put_graph("paged", network())
    page.open("models/paged?tab=Passes")
    page.field("Save as").fill("paged")
    page.press("Apply")
    page.press("Cancel")
    assert client.graph("paged").info().digest == stored.digest
    page.field("Save as").fill("paged-small")
    page.press("Apply")
    expect(page.result).to_contain_text(
        re.compile(r"from 7 to 5 nodes.*the same.*data \(2, 3, 8, 8\).*1 × BatchNorm")
    )
    expect(page.locator(".node.removed .op")).to_have_text(["BatchNorm", "Dropout", "input", "SoftmaxOutput"])
    expect(page.locator(".node.changed .op")).to_have_text(["Convolution 3×3"] * 2)
    expect(page.locator(".node.added .op")).to_have_text(["softmax"])
    for name, option, text, verdict in (
        ("scale_outputs", "by", "3", "The outputs changed"),
        ("extract", "outputs", '"relu"', "to 3 nodes"),
        ("quantize", "to", "int8", "The outputs differ by up to"),
    ):
        page.field("Pass").select_option(name)
        page.field(option).fill(text)
        page.field("Save as").fill(f"paged-{name}")
        page.press("Apply")
        expect(page.result).to_contain_text(verdict)


@pytest.mark.slow
def test_an_onnx_model_with_its_data_runs_on_random_inputs(page, tmp_path):
    (tmp_path / "weights").write_bytes(WEIGHT.tobytes())
    page.open("models")
    page.upload(with_data_at(written(tmp_path, DENSE, w=WEIGHT), "weights"), tmp_path / "weights")
    expect(page.locator(".node", has_text="MatMul")).to_contain_text("(batch, 400)")
    page.press("Run", "tab")
    page.field("batch").fill("3")
    page.press("Run")
    expect(page.result).to_contain_text("float32 (3, 400)")


@pytest.mark.slow
def test_finding_zooming_and_panning_in_a_deep_model(page, client):
    graph = opserve.Graph()
    x, mask = graph.input("data", (1, 4)), graph.input("mask", (1, 4))
    for layer in range(400):
        inner = graph.add("elemwise_add", graph.add("tanh", x), mask)
        x = graph.add("elemwise_mul", x, inner, name=f"layer{layer}")
    graph.outputs = [x]
    client.put_graph("paged", graph)
    page.open("models/paged")
    expect(page.locator(".node")).to_have_count(1203)
    page.get_by_placeholder("Find a node").fill("layer333")
    expect(page.node("layer333")).to_be_in_viewport()
    before = page.node("layer333").bounding_box()
    page.mouse.move(40, 400)
    page.mouse.down()
    page.mouse.move(40, 300, steps=2)
    page.mouse.up()
    assert page.node("layer333").bounding_box()["y"] == pytest.approx(before["y"] - 100, abs=2)
    page.press("Zoom in")
    assert page.node("layer333").bounding_box()["width"] > 1.2 * before["width"]
    page.press("Fit")
    for name in "layer0", "layer399":
        expect(page.node(name)).to_be_in_viewport()


@pytest.mark.slow
def test_keys_and_progress_under_a_path_prefix(visit, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "mounted.py").write_text(SITE)
    opserve.save(network(), tmp_path / "net-symbol.json", tmp_path / "net-0000.params")
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "mounted:site",
        "--host",
        "127.0.0.1",
        "--port",
        port := free_port(),
    ]
    with Process(command, port, tmp_path / "log", ready_path="/ml/readyz", cwd=tmp_path) as site:
        page = visit(f"{site.url}/ml")
        page.open("operators/waits")
        for question, key in ("OPSERVE_API_KEY", "typo"), ("That API key is wrong", "read"):
            expect(page.get_by_role("dialog")).to_contain_text(question)
            page.keyboard.type(f"{key}\n")
        page.press("Run")
        expect(page.get_by_text("1 of 2")).to_be_visible()
        (tmp_path / "go").touch()
        page.expect_values("[[1, -2, 3], [-4, 5, 6]]")
        command = ["sh", "-c", page.get_by_label("The call in curl").text_content()]
        assert "outputs" in subprocess.check_output(
            command, env=os.environ | {"OPSERVE_API_KEY": "read"}, text=True
        )
        page.open("models")
        page.upload(*tmp_path.glob("net-*"))
        expect(page.get_by_role("dialog")).to_contain_text("OPSERVE_WRITE_KEY")
        page.keyboard.type("write\n")
        expect(page.node("conv")).to_be_visible()
