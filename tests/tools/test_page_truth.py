"""The web page shows nothing that is false, loses no work, and is in nobody's way."""

import re
import shutil

import numpy as np
import pytest

import opserve
from tests.graphs import floats, network
from tests.onnx.models import written
from tests.servers import Process, free_port, wait_for
from tests.tools import browsing
from tests.tools.browsing import expect, npy

browser, visit, page = browsing.browser, browsing.visit, browsing.page
pytestmark = pytest.mark.slow


def text_file(content):
    return {"name": "x.csv", "mimeType": "text/csv", "buffer": content.encode()}


def ready(page, operator, name="data"):
    page.open(f"operators/{operator}")
    expect(page.field(name)).not_to_be_empty()
    return page.field(name)


def test_rounded_digits_never_look_exact(page):
    ready(page, "square").fill("[3333, 0.1]")
    page.press("Run")
    page.expect_values("[11108889, 0.010000001]")
    page.field("data").fill(str([100.002] * 300 + [100.004]))
    page.press("Run")
    expect(page.result).to_contain_text("min 10000.399 · max 10000.8 · mean ≈ 10000")
    expect(page.result.locator("pre")).to_contain_text("10000.399")
    expect(page.result.get_by_role("img", name="output as a line")).to_be_visible()


@pytest.mark.parametrize(
    "text, outcome",
    [
        ("1,,3\n4,5,\n", "value is missing"),
        ("\t2\t3\n4\t5\t\n", "value is missing"),
        ("1\n\n3\n", "value is missing"),
        ("1,5;2,5\n3,5;4,5\n", "decimal comma"),
        ("1,5\t2,5\n", "decimal comma"),
        ("[1 2; 3 4]", "[[1, 2], [3, 4]]"),
        ("1;2\r\n3;4\r\n", "[[1, 2], [3, 4]]"),
        ("[[1, 2,], (3, 4)]", "[[1, 2], [3, 4]]"),
        ('"1","2"\n"3","4"\n', "[[1, 2], [3, 4]]"),
    ],
)
def test_a_table_is_read_right_or_not_at_all(page, text, outcome):
    ready(page, "_copy")
    page.get_by_label("File for data").set_input_files(text_file(text))
    page.press("Run")
    if outcome.startswith("["):
        page.expect_values(outcome)
    else:
        expect(page.locator("[data-name=data]")).to_contain_text(outcome)


def optimize_in_place(page):
    page.field("Save as").fill("paged")
    page.press("Apply")
    page.press("Replace")


def test_every_tab_describes_the_stored_model(page, client):
    client.put_graph("paged", network())
    page.open("models/paged?tab=Passes")
    optimize_in_place(page)
    expect(page.result).to_contain_text("from 7 to 5 nodes")
    page.press("Model", "tab")
    expect(page.get_by_role("tabpanel")).to_contain_text("Nodes5")
    page.press("Passes", "tab")
    optimize_in_place(page)
    expect(page.result).to_contain_text("left the nodes as they were")
    assert page.downloaded("Download as ONNX")
    client.put_graph("paged", network(3))
    page.press("Run", "tab")
    page.press("Run")
    expect(page.get_by_text("has been replaced on the server")).to_be_visible()
    expect(page.node("BatchNorm")).to_be_visible()


def test_stop_after_a_save_says_that_it_was_saved(page, client):
    before, held = client.put_graph("paged", network()).digest, []
    page.route("**/graphs/paged/passes*", lambda route: held.append(route.fetch()))
    page.open("models/paged?tab=Passes")
    optimize_in_place(page)
    wait_for(lambda: page.wait_for_timeout(20) or held)
    page.press("Stop")
    expect(page.get_by_text("had finished before it could be stopped")).to_be_visible()
    assert client.graph("paged").info().digest != before


def test_a_link_keeps_the_form(page, client):
    ready(page, "jitter").fill("[[7, 8]]")
    page.field("dtype of data").select_option("float64")
    page.field("seed").fill("5")
    page.field("Training mode").check()
    page.reload()
    expect(page.field("data")).to_have_value("[[7, 8]]")
    expect(page.field("dtype of data")).to_have_value("float64")
    expect(page.field("seed")).to_have_value("5")
    expect(page.field("Training mode")).to_be_checked()
    page.get_by_label("File for data").set_input_files(npy(floats(9), "mine.npy"))
    page.reload()
    page.press("Run")
    expect(page.locator("[data-name=data]")).to_contain_text("doesn't hold mine.npy")

    client.put_graph("paged", network())
    page.open("models/paged")
    page.field("data").fill("1, 3, 3, 3")
    page.keyboard.press("Enter")
    expect(page.node("conv")).to_contain_text("(1, 4, 1, 1)")
    page.press("Run", "tab")
    page.field("data").fill(typed := str(np.ones((1, 3, 3, 3), int).tolist()))
    page.reload()
    expect(page.field("data")).to_have_value(typed)
    expect(page.node("conv")).to_contain_text("(1, 4, 1, 1)")


@pytest.mark.parametrize("text", [" ", ", "])
def test_a_string_argument_is_taken_as_typed(page, text):
    ready(page, "joined_by", "text").fill('["one two", "three"]')
    page.field("separator").fill(text)
    page.press("Run")
    expect(page.result.locator("pre")).to_have_js_property("textContent", f'"one two{text}three"')


def test_a_text_file_has_an_item_on_each_line(page):
    ready(page, "count_words", "text")
    page.get_by_label("File for text").set_input_files(text_file("[INFO] up and running\n[WARN] hot\n"))
    page.press("Run")
    page.expect_values("[4, 2]")


def test_a_snippet_is_the_call_on_the_screen(page):
    ready(page, "relu").fill("[1]")
    page.press("Run")
    page.expect_values("[1]")
    page.field("data").fill("[4321]")
    expect(page.get_by_label("The call in curl")).to_contain_text("4321")


def test_an_upload_without_arrays_is_warned_of(page, tmp_path):
    graph, files = network(), [tmp_path / "bare-symbol.json", tmp_path / "bare-0000.params"]
    graph.args, graph.aux = {}, {}
    opserve.save(graph, *files)
    page.open("models")
    page.upload(*files)
    expect(page.get_by_text("It has no weights")).to_be_visible()
    page.upload(*files)
    page.field("Another name").fill("no/good")
    page.press("Keep both")
    expect(page.get_by_role("dialog")).to_contain_text("can't be stored")
    page.field("Another name").fill("good")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Stored good from")).to_be_visible()


def test_only_files_that_their_own_tools_open_are_offered(page, tmp_path):
    page.open("models")
    page.upload(written(tmp_path, "g (float[N] x) => (float[N] y) { y = Relu(x) }"))
    expect(page.get_by_role("button", name="ONNX")).to_be_visible()
    assert not page.get_by_role("button", name="MXNet").count()


def test_a_file_is_converted_to_the_models_dtype(page, client):
    client.put_graph("paged", network())
    page.open("models/paged?tab=Run")
    page.get_by_label("File for data").set_input_files(npy(np.ones((1, 3, 5, 5))))
    expect(page.locator("[data-name=data]:visible")).to_contain_text("converted from float64")
    page.press("Run")
    expect(page.result).to_contain_text("float32 (1, 5)")


def test_after_stop_the_next_run_says_why_it_waits(page):
    ready(page, "misbehave")
    page.field("seconds").fill("1.5")
    with page.expect_request(lambda request: "forward" in request.url):
        page.press("Run")
    page.press("Stop")
    page.press("Run")
    expect(page.get_by_text("still be stopping the last call")).to_be_visible()
    expect(page.result.locator("pre")).to_be_visible()


def test_search_knows_the_usual_words(page):
    page.open("")
    names = page.get_by_role("navigation", name="Operators").locator("a b")
    for words, first in {
        "multiply": "broadcast_mul",
        "average": "mean",
        "add": "broadcast_add",
        "gemm": "linalg_gemm",
    }.items():
        page.field("Search operators").fill(words)
        expect(names.first).to_be_visible()
        assert first in names.all_inner_texts()[:4]
    expect(names.get_by_text("onnx::Gemm")).to_be_visible()


def test_an_operator_says_whether_it_is_compiled_and_has_its_hessian(page):
    ready(page, "silu").fill("[0]")
    expect(page.get_by_text("It is compiled")).to_be_visible()
    page.press("Hessian")
    page.expect_values("[[0.5]]")
    ready(page, "chatty")
    expect(page.get_by_text(re.compile("runs by value.*print"))).to_be_visible()


def test_the_main_jobs_in_firefox(server, client, tmp_path):
    if not (shutil.which("geckodriver") and shutil.which("firefox")):
        pytest.skip("needs firefox and geckodriver")
    port, files = free_port(), [tmp_path / "foxed-symbol.json", tmp_path / "foxed-0000.params"]
    opserve.save(network(), *files)
    np.save(tmp_path / "x.npy", np.ones((1, 3, 5, 5)))
    command = ["geckodriver", "--host", "127.0.0.1", "--port", port, "--websocket-port", free_port()]
    # With a proxy that isn't there, it can reach nothing but this machine.
    proxy = {"proxyType": "manual", **dict.fromkeys(("httpProxy", "sslProxy"), f"127.0.0.1:{free_port()}")}
    wishes = {"moz:firefoxOptions": {"args": ["-headless"]}, "timeouts": {"implicit": 60_000}, "proxy": proxy}
    with Process(command, port, tmp_path / "log", ready_path="/status") as driver:
        session = driver.http.post("/session", json={"capabilities": {"alwaysMatch": wishes}}).json()["value"]

        def post(path, **body):
            reply = driver.http.post(f"/session/{session['sessionId']}/{path}", json=body)
            assert reply.is_success, reply.text
            return reply.json()["value"]

        def find(path):
            return "element/" + post("element", using="xpath", value=path).popitem()[1]

        def press(text, role="not(@role)"):
            post(find(f"//button[.='{text}'][{role}][not(ancestor::*[@hidden])]") + "/click")

        try:
            post("url", url=f"{server.url}/#operators/square")
            find("//span[.='float32 (2, 3)']")
            press("Gradients")
            find("//pre[contains(., '-8, 10, 12')]")
            post("url", url=f"{server.url}/#models")
            post(
                find("//label[contains(., 'Upload a model')]/input") + "/value",
                text="\n".join(map(str, files)),
            )
            press("Run", "@role")
            post(
                find("//div[@class='models']//input[@aria-label='File for data']") + "/value",
                text=f"{tmp_path}/x.npy",
            )
            press("Run")
            find("//span[.='float32 (1, 5)']")
            press("Passes", "@role")
            press("Apply")
            find("//b[contains(., 'from 7 to 5 nodes')]")
        finally:
            driver.http.delete(f"/session/{session['sessionId']}")
            for name in {x.name for x in client.list_graphs()} & {"foxed", "foxed.optimize"}:
                client.delete_graph(name)
