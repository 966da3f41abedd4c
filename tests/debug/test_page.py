"""The page's markup and data. What a browser makes of them is tested in tests/integration."""

import html
import json
import re
import threading
from xml.etree import ElementTree

import pytest
import torch

import phi
from phi.core.strides import channels_last, row_major
from phi.debug.reports import page as page_module
from phi.debug.reports.page import page
from phi.debug.reports.stride_picture import pattern_name, stride_pictures
from tests.support import add_axpy_kernel, trace_with_names


def timeline_data(text):
    return json.loads(re.search(r'id="data">(.*?)</script>', text).group(1))


def words(markup):
    return " ".join(html.unescape(re.sub(r"<svg.*?</svg>|<[^>]+>", " ", markup)).split())


def copy_rows(text):
    return re.findall(r'<li><div class="amount">.*?</li>', text)


def changes(text):
    return [words(row.partition('<div class="change">')[2]) for row in copy_rows(text)]


def boxes(picture):
    return [each.get("class") for each in ElementTree.fromstring(picture).iter("rect")]


def test_an_empty_trace_says_so():
    with phi.trace() as trace:
        pass
    text = page(trace)
    assert all(each in text for each in ("no events", "No copies", "No calls", "Nothing was compiled"))
    assert "<canvas" not in text


def test_copies_are_ranked_and_capped(axpy, monkeypatch):
    add_axpy_kernel(axpy)
    monkeypatch.setattr(page_module, "MAX_COPY_ROWS", 2)
    with phi.trace(max_events=1) as trace:
        phi.run(axpy, torch.ones(2, 2).T, torch.ones(2, 2))
        phi.run(axpy, torch.ones(4, 4), torch.ones(4, 4).T)
        phi.run(axpy, torch.ones(8, 8).T, torch.ones(8, 8))
    text = page(trace)
    first, second = map(words, copy_rows(text))
    assert first.startswith(f"256 B 1 copy {axpy}: x by phi")
    assert second.startswith(f"64 B 1 copy {axpy}: y by phi")
    assert "Left out: 1 smaller row." in text
    assert "dropped the last 2 calls" in text


def test_a_write_back_shows_the_users_tensor_as_it_is(axpy):
    add_axpy_kernel(axpy)
    with phi.trace() as trace:
        phi.run(f"{axpy}_", torch.ones(3, 2).T, torch.ones(2, 3))
    assert changes(page(trace)) == [
        "is transposed (1, 2) → needs row-major (3, 1)",
        "is transposed (1, 2) ← kernel wrote row-major (3, 1)",
    ]


@pytest.mark.parametrize(
    ("layout", "y", "expected"),
    [
        ("ALL_LAYOUT", torch.ones(2, 3), "is float32 → needs float64"),
        ("STRIDED", torch.ones(2, 6)[:, ::2], "is float32 → needs float64"),
        ("ALL_LAYOUT", torch.ones(3, 2).T, "is transposed (1, 2) float32 → needs row-major (3, 1) float64"),
    ],
)
def test_a_cast_shows_strides_only_if_they_offend(axpy, layout, y, expected):
    add_axpy_kernel(axpy, layout=layout, inputs={"y": phi.Arg("float64")})
    with phi.trace() as trace:
        phi.run(axpy, torch.ones(2, 3), y)
    assert changes(page(trace)) == [expected]


def test_names_stay_text(axpy, tmp_path):
    name = "</script><!--<script><img src=x>\"'&amp;{0}$1\u2028\ud800"
    shown, trace = name.replace("\u2028\ud800", r"\u2028\ud800"), trace_with_names(axpy, name)
    trace.save(tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert [text.count(each) for each in ("<script", "</script", "<img", "<!--", "\u2028")] == [2, 2, 0, 0, 0]
    assert words(copy_rows(text)[0]).count(shown) == 2  # the path and the sentence
    data = timeline_data(text)
    assert {shown, f"{shown}:1"} <= set(data["strings"])
    assert [lane["name"] for lane in data["lanes"]] == [shown]


def test_a_repeated_call_adds_only_its_times(axpy):
    add_axpy_kernel(axpy)
    x = torch.ones(2)
    with phi.trace() as trace:
        for _ in range(3):
            phi.run(axpy, x, x)
    before = len(page(trace))
    trace.events += trace.events[-1:] * 1000
    assert len(page(trace)) - before < 40 * 1000


def test_lanes_and_details_are_bounded(axpy, monkeypatch):
    add_axpy_kernel(axpy)
    monkeypatch.setattr("phi.debug.reports.timeline_data.MAX_LANES", 2)
    monkeypatch.setattr("phi.debug.reports.timeline_data.MAX_DETAIL_BYTES", 0)
    with phi.trace() as trace:
        for length in range(2, 6):
            x = torch.ones(length, length)
            thread = threading.Thread(target=phi.run, args=(axpy, x.T, x), name=str(length))
            thread.start()
            thread.join()
    data = timeline_data(page(trace))
    assert [lane["name"] for lane in data["lanes"]] == ["2", "3", "(other threads)"]
    assert sum("it has strides" in each for each in data["strings"]) == 1


PATTERNS = [
    ((8, 8), (8, 1), "row-major"),
    ((8, 8), (1, 8), "transposed"),
    ((8, 4), (7, 2), "stepped"),
    ((8, 8), (20, 1), "stepped"),
    ((8, 8), (2, 16), "transposed, stepped"),
    ((8, 8), (0, 1), "broadcast"),
    ((8, 8), (1, 0), "broadcast"),
    ((8, 8), (0, 0), "broadcast"),
    ((8, 8), (2, 1), "overlapping"),
    ((2, 3, 8, 8), channels_last((2, 3, 8, 8)), "channels-last"),
    ((), (), "one element"),
    ((9,), (3,), "stepped"),
    ((9,), (0,), "broadcast"),
    ((0, 4), (1, 7), "empty"),
    ((2,) * 16, row_major((2,) * 16)[::-1], "transposed"),
]


def test_each_pattern_has_its_name_and_a_small_picture_of_its_own():
    assert [pattern_name(dims, strides) for dims, strides, _ in PATTERNS] == [name for *_, name in PATTERNS]
    pictures = [stride_pictures(dims, strides, row_major(dims))[0] for dims, strides, _ in PATTERNS]
    assert len({each.partition(">")[2] for each in pictures}) == len(PATTERNS)
    assert all(0 < len(boxes(each)) < 80 for each in pictures)


@pytest.mark.parametrize(
    ("strides", "memory"), [((2, 1), "0 0 1 1"), ((1, 2), "0 1 0 1"), ((4, 2), "0 - 0 - 1 - 1"), ((0, 1), "0 0")]
)
def test_the_strip_shows_which_row_is_at_each_address(strides, memory):
    picture, _ = stride_pictures((2, 2), strides, (2, 1))
    strip = boxes("<svg><circle" + picture.partition("<circle")[2])
    assert " ".join(strip).replace("row", "").replace("skipped", "-") == memory


def test_the_picture_is_of_the_dimensions_that_differ():
    dims = (5, 6, 7, 8)
    picture, _ = stride_pictures(dims, (56, 280, 8, 1), row_major(dims))
    assert sorted(re.findall(r"dim (\d)", picture)) == ["0", "1"]
