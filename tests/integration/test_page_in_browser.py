"""A saved trace, opened in Chromium."""

import collections
import os
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import phi
from phi.debug.reports.comparison import compare
from phi.registry.observe.event import Compile, Event
from tests.patching.models import Scaler
from tests.support import add_axpy_kernel, trace_with_names

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"]
FIRST_LANE_Y = 58
MICROSECOND, MILLISECOND = 1_000, 1_000_000

# The share of a row of the canvas that has a part's colour, once the next frame is drawn.
SHARE_IN_COLOUR = """async ([part, y]) => {
  await new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)));
  const canvas = document.querySelector("canvas");
  const colour = parseInt(getComputedStyle(canvas).getPropertyValue(`--${part}`).slice(1), 16);
  const row = new DataView(canvas.getContext("2d").getImageData(0, y, canvas.width, 1).data.buffer);
  let count = 0;
  for (let x = 0; x < canvas.width; x++) count += row.getUint32(4 * x) >>> 8 === colour;
  return count / canvas.width;
}"""


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs one of {BROWSERS} on PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        yield launched
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a trace's page. By the test's end, it must have had no error and asked for nothing but itself."""
    path, tabs, problems, requests = tmp_path / "trace.html", [], [], set()

    def show(trace, **options):
        trace.save(path)
        tab = browser.new_page(offline=True, **options)
        tabs.append(tab)
        tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("request", lambda request: requests.add(request.url))
        tab.goto(path.as_uri())
        return tab

    yield show
    for tab in tabs:
        tab.close()
    assert (problems, requests) == ([], {path.as_uri()})


@pytest.fixture
def timed(axpy):
    """Makes a trace of calls with known times. Each is its line, its start, and the nanoseconds of each part."""
    add_axpy_kernel(axpy)

    def timed(calls):
        with phi.trace() as trace:
            phi.run(axpy, torch.ones(2, 2).T, torch.ones(2, 2))
        plan = trace.events.pop().plan
        for line, start, parts in calls:
            event, now = Event(f"model.py:{line}", "main"), trace.start_ns + start
            event.plan = plan
            for part, length in parts.items():
                event.laps += part, now
                now += length
            event.laps += None, now
            trace.events.append(event)
        return trace

    return timed


@pytest.fixture
def compile_then_quick_calls(timed):
    quick = {"dispatch": 2 * MICROSECOND, "kernel": 3 * MICROSECOND}
    calls = [(line, 300 * MILLISECOND + line * 10 * MICROSECOND, quick) for line in range(2, 10)]
    trace = timed([(1, 0, {"compile": 300 * MILLISECOND}), *calls])
    trace.events[0].compiles = (Compile("a loop", "first use", 300e3),)
    trace.events[0].aliases = {"out": "x"}
    return trace


def share_of(tab, part, y=FIRST_LANE_Y - 12):
    return tab.evaluate(SHARE_IN_COLOUR, [part, y])


def point(tab, share):
    box = tab.locator("canvas").bounding_box()
    return box["x"] + share * box["width"], box["y"] + FIRST_LANE_Y


def details(tab, box):
    expect(tab.locator(box)).to_be_visible()
    return dict(zip(*(tab.locator(f"{box} {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))


def test_an_empty_trace(show):
    with phi.trace() as trace:
        pass
    expect(show(trace).locator("#timeline")).to_contain_text("no events")


def test_the_ranking_needs_no_script(show, axpy):
    add_axpy_kernel(axpy)
    with phi.trace(torch_copies=True) as trace:
        phi.run(axpy, torch.ones(4, 4).T, torch.ones(4, 4))
        phi.run(axpy, torch.ones(16, 16), torch.ones(16).expand(16, 16))
        torch.ones(8, 16)[:, ::2].contiguous()
    tab = show(trace, java_script_enabled=False)
    assert tab.locator(".amount b").all_inner_texts() == ["1.0 KiB", "256 B", "64 B"]
    patterns = tab.locator("figure:first-child figcaption b").all_inner_texts()
    assert patterns == ["broadcast", "stepped", "transposed"]
    widths = [each.bounding_box()["width"] for each in tab.locator(".amount rect").all()]
    assert [each / widths[0] for each in widths] == pytest.approx([1, 1 / 4, 1 / 16], abs=0.01)


def test_torchs_copies_have_a_lane(show):
    with phi.trace(torch_copies=True) as trace:
        torch.ones(512, 512).T.contiguous()
    tab = show(trace)
    expect(tab.locator(".lane")).to_have_text("MainThread: torch's copies")
    tab.click("#next")
    assert "1.0 MiB" in details(tab, "#selected")["copied"]
    assert share_of(tab, "torch") > 0.4


def test_hovering_shows_the_call_under_the_pointer(show, timed):
    parts = {"dispatch": MILLISECOND, "copy": 3 * MILLISECOND, "kernel": 6 * MILLISECOND}
    tab = show(timed([(line, line * 45 * MILLISECOND, parts) for line in range(3)]))
    assert [share_of(tab, part) for part in parts] == pytest.approx([0.03, 0.09, 0.18], abs=0.01)
    for line, share in enumerate((0.05, 0.5, 0.95)):
        tab.mouse.move(*point(tab, share))
        facts = details(tab, "#tip")
        assert (facts["called at"], facts["kernel"]) == (f"model.py:{line}", "axpy_kernel")
    assert facts["time"] == "dispatch 1.00 ms, copy 3.00 ms, kernel 6.00 ms"
    assert facts["copied"].startswith("x (layout, 16 B): it has strides (1, 2)")
    tab.mouse.move(*point(tab, 0.25))
    expect(tab.locator("#tip")).to_be_hidden()


def test_zooming_and_panning(show, timed):
    tab = show(timed([(line, line * MILLISECOND, {"kernel": MILLISECOND}) for line in range(100)]))
    shown = tab.locator("#range")
    expect(shown).to_have_text("100 ms from 0 µs.")
    tab.click("#zoom-in")
    expect(shown).to_have_text("50.0 ms from 25.0 ms.")
    tab.mouse.move(*point(tab, 0.75))
    tab.mouse.down()
    tab.mouse.move(*point(tab, 0.25), steps=3)
    tab.mouse.up()
    expect(shown).to_have_text("50.0 ms from 50.0 ms.")
    expect(tab.locator("#selected")).to_be_hidden()
    tab.keyboard.down("Control")
    tab.mouse.wheel(0, -120)
    tab.keyboard.up("Control")
    expect(shown).to_contain_text("25.0 ms from 56.")
    assert details(tab, "#tip")["called at"] == "model.py:62"
    tab.keyboard.press("Home")
    tab.mouse.dblclick(*point(tab, 0.105))
    expect(shown).to_have_text("2.00 ms from 9.50 ms.")


def test_quick_calls_can_be_found_next_to_a_long_compile(show, compile_then_quick_calls):
    tab = show(compile_then_quick_calls)
    assert share_of(tab, "compile") > 0.99
    assert share_of(tab, "dispatch") > 0
    tab.mouse.click(*point(tab, 0.5))
    facts = details(tab, "#selected")
    assert (facts["compiled"], facts["aliases"]) == ("a loop, in 300.00 ms: first use", "out is a view of x")
    expect(tab.locator("#compiles tbody")).to_contain_text("first use")
    tab.click("#next")
    assert details(tab, "#selected")["called at"] == "model.py:2"
    assert share_of(tab, "kernel") == pytest.approx(0.3, abs=0.02)
    tab.check("#shorten")
    assert share_of(tab, "compile") < 0.4
    tab.mouse.move(*point(tab, 0.99))
    assert details(tab, "#tip")["called at"] == "model.py:9"


def test_both_colour_schemes_fit_a_phone(show, compile_then_quick_calls):
    tab, papers = show(compile_then_quick_calls, viewport={"width": 340, "height": 700}), set()
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        papers.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert share_of(tab, "compile") > 0.9
        assert tab.evaluate("document.documentElement.scrollWidth") <= 340
    assert len(papers) == 2


def test_names_stay_text(show, axpy):
    name = "</script><script>ran=1</script><!--<img src=x onerror=ran=1>\"'&amp;${ran=1}{0}\u2028\ud800"
    shown, trace = name.replace("\u2028\ud800", r"\u2028\ud800"), trace_with_names(axpy, name)
    # Without the policy, which would hide a mistake in the escaping.
    tab = show(trace, bypass_csp=True, viewport={"width": 340, "height": 700})
    tab.click("#next")
    facts = details(tab, "#selected")
    assert (facts["kernel"], facts["called at"], tab.inner_text(".lane")) == (shown, f"{shown}:1", shown)
    assert [tab.inner_text(each).count(shown) for each in ("#copies", "#calls")] == [2, 2]
    assert tab.evaluate("[typeof ran, document.scripts.length, document.images.length]") == ["undefined", 2, 0]
    assert tab.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_full_trace_is_small_and_quick(show, timed, tmp_path):
    parts = {"dispatch": 4321, "copy": 2345, "kernel": 1234}
    tab = show(timed([(call % 500, call * 10 * MICROSECOND, parts) for call in range(100_000)]))
    assert (tmp_path / "trace.html").stat().st_size < 4e6
    start = time.perf_counter()
    for _ in range(5):
        tab.click("#whole")
        assert share_of(tab, "dispatch") > 0.95
    assert time.perf_counter() - start < 10


def traced_step(name, dtype=torch.bfloat16):
    """32 like layers under this name."""
    model = torch.nn.Sequential(collections.OrderedDict({name: torch.nn.Sequential(*(Scaler() for _ in range(32)))}))
    x = torch.ones(64, 16, dtype=dtype, requires_grad=True)
    with phi.trace(torch_copies="all") as trace:
        model.to(dtype)(x).sum().backward()
    return trace


@pytest.mark.parametrize("width", [1280, 390])
def test_a_step_fits_the_page_and_its_modules_names_stay_text(show, width):
    name = "<img src=x onerror=alert(x)>&amp;</script>"
    tab = show(traced_step(name), viewport={"width": width, "height": 900})
    expect(tab.locator("header .legend")).to_contain_text("other kernels")
    expect(tab.locator("#remedies")).to_contain_text("Call phi.patch(model), which runs rms_norm")
    for section in ("#lines", "#copies"):
        expect(tab.locator(f"{section} .module").first).to_have_text(f"{name}.* (32 Scaler)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert tab.locator("img").count() == 0


def test_a_comparison_shows_both_steps(show):
    name = "<img src=x>"
    changes = compare(traced_step(name).summary(), traced_step(name, torch.float32).summary(), (name, "b.json"))
    tab = show(SimpleNamespace(save=lambda path: path.write_text(changes.page(), encoding="utf-8")))
    assert (tab.locator("header .bar").count(), tab.locator("img").count()) == (2, 0)
    expect(tab.locator("#copies")).to_contain_text(f"{name}.* (32 Scaler)")
