"""The page says what the report says, and a port's text stays text."""

import math
from html.parser import HTMLParser

import pytest

from shampoo_ref.conformance.checking.results import Diagnosis, PortReport, Report, Result
from shampoo_ref.conformance.reports.html_report import render

MARKUP = '"></title><script>alert(1)</script><img src=x> {{ 7 * 7 }} ε'


class Page(HTMLParser):
    def __init__(self, *ports):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render(Report(shampoo_ref="1", passed=False, ports=list(ports))))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def result(name, verdict, errors=(), message=""):
    return Result(
        id=f"shampoo/trajectory/{name}",
        algorithm="shampoo",
        tier="trajectory",
        profile="float64",
        verdict=verdict,
        tolerance=1e-10,
        errors=list(errors),
        message=message,
    )


def failing(errors, text="wrong"):
    failure = result("b", "failed", errors, text)
    return PortReport(
        name=text,
        version=text,
        verdict="failed",
        message=text,
        results=[result("a", "passed", [1e-14]), failure, result("c", "not covered", [], text)],
        diagnoses=[
            Diagnosis(first=failure, worst=failure, failures=1, mistake=text, explanation=text)
        ],
    )


def test_a_ports_text_stays_text_and_nothing_is_fetched():
    page = Page(failing([1e-3, 1e-2], MARKUP))
    assert MARKUP in page.text
    assert [tag for tag, _ in page.tags] == [tag for tag, _ in Page(failing([1e-3, 1e-2])).tags]
    assert not page.all("script")
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_the_grid_has_a_cell_for_each_case_and_port():
    other = PortReport(name="other", verdict="passed", results=[result("b", "passed", [2e-13])])
    page = Page(failing([0.5]), other)
    assert [cell.get("class") for cell in page.all("td")[-6:]] == [
        *("passed", None),
        *("failed", "passed"),
        *("not-covered", None),
    ]
    assert "✓ 2.0e-13" in page.text
    assert "✗ 5.0e-01" in page.text


def test_a_failure_is_drawn_above_the_diagonal_and_a_pass_below():
    page = Page(failing([2e-10]))
    (passed,) = page.all("circle")
    (miss,) = (path["d"] for path in page.all("path") if path["class"] == "miss")
    x, y = map(float, miss[1:].partition("m")[0].split())
    assert x / 300 + y / 240 < 1 < float(passed["cx"]) / 300 + float(passed["cy"]) / 240


@pytest.mark.parametrize("error", [0.0, 1e-300, 1e300, math.inf, math.nan])
def test_any_error_is_drawn_inside_the_plot(error):
    page = Page(failing([error, 1e-12]))
    heights = [float(circle["cy"]) for circle in page.all("circle")]
    heights += [
        float(path["d"].partition("m")[0].split()[1])
        for path in page.all("path")
        if path["class"] == "miss"
    ]
    assert len(heights) == 4
    assert all(0 <= height <= 240 for height in heights)


def test_a_port_that_never_ran_still_gets_a_page():
    assert "no GPU" in Page(PortReport(name="cupy", verdict="not run", message="no GPU")).text
