"""The report, as Chromium shows it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from small_models import FLOAT, build, classifier, node, normal, save
from test_control import BRANCHES

import stretto
from stretto.cli import main
from stretto.cli.display import duration
from stretto.cli.report.page import render

NAMES = ["</script><script>document.title='run'</script>", "\"'><img src=x onerror=alert(1)>", "../../{{7*7}}&amp;"]
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


def report(model, *options):
    with pytest.raises(SystemExit) as end:
        main(["report", str(model), "-o", str(path := model.with_suffix(".html")), *map(str, options)])
    assert not end.value.code
    return path


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    nodes = [
        node("Conv", "x w", "conv", pads=[1] * 4),
        node("Softmax", "conv", "soft", axis=1),
        node("MaxPool", "soft", "y", kernel_shape=[2, 2]),
    ]
    for each, name in zip(nodes, NAMES):
        each.name = name
    source = build(nodes, {"x": (FLOAT, [1, 3, 12, 12])}, {"y": (FLOAT, [1, 16, 11, 11])}, w=normal(16, 3, 3, 3))
    model = stretto.tune(source, threads=1, routines=["cpu:chl"])
    model.save(path := tmp_path_factory.mktemp("report") / "<b>net.onnx")
    return path, model.plan


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def show(browser):
    """Opens a file. The page may not complain, raise, open a dialog or fetch anything."""
    page, problems = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert not problems


def shown_steps(page):
    return page.locator("#table > tbody:not([hidden])").evaluate_all("steps => steps.map(s => +s.id.slice(5))")


def test_a_plan_records_the_work_and_memory_of_its_steps(tuned):
    plan = stretto.Plan.from_json(tuned[1].to_json())
    conv, image, features = plan.steps[0], 4 * 3 * 12 * 12, 4 * 16 * 12 * 12
    assert (conv.operations, conv.traffic) == (2 * 27 * 16 * 12 * 12, image + 4 * 27 * 16 + features)
    assert conv.live_bytes == features < max(step.live_bytes for step in plan.steps) <= plan.arena_bytes
    assert min(plan.ceilings) > 1e8


def test_the_page_shows_the_plan_and_keeps_names_as_text(tuned, show):
    path, plan = tuned
    page = show(report(path))
    assert page.title() == "<b>net.onnx: Stretto report"
    assert duration(plan.time).split()[0] in page.inner_text("h1")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert all(name in page.inner_text("#table") and name in page.text_content("#time svg") for name in NAMES)
    assert page.locator("#conversions tbody tr").count() == sum(not step.numbers for step in plan.steps) > 0
    assert page.locator("#roofline circle").count() == sum(bool(step.operations) for step in plan.steps) > 0
    assert page.locator("#arena rect").count() == len(plan.steps) and page.locator("#precision circle").count() > 0
    page.locator("#time svg a").first.click()
    page.wait_for_selector("#step-1 .details")
    assert page.locator(".candidates td:first-child").count() == len(plan.steps[0].candidates) > 1
    assert plan.steps[0].routine in page.inner_text(".winner") and NAMES[0] in page.inner_text(".details")


def test_a_thousand_steps_can_be_searched_and_sorted(tuned, show, tmp_path):
    times = 1e-6 * (1 + np.random.default_rng(0).permutation(1000))
    first = replace(tuned[1].steps[0], candidates=tuned[1].steps[0].candidates[:3])
    steps = [replace(first, layers=("a", f"block{n}/conv"), numbers=(n,), time=t) for n, t in enumerate(times.tolist())]
    (path := tmp_path / "long.html").write_text(render(replace(tuned[1], steps=steps), "long", {}, ""), "utf-8")
    page = show(path)
    page.click("#table > thead th:nth-child(5)")
    assert shown_steps(page) == (np.argsort(-times) + 1).tolist()
    page.click("#table > thead th:nth-child(5)")
    page.fill("#search", "BLOCK99 conv")
    assert shown_steps(page) == sorted([100, *range(991, 1001)], key=lambda number: times[number - 1])
    assert page.inner_text("#found").startswith("11 of 1,000 steps")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_an_untuned_model_is_tuned_first(tmp_path, show):
    page = show(report(save(BRANCHES, tmp_path / "branches.onnx"), "--time-budget", 0))
    assert "In the then_branch of step" in page.inner_text("#table")


def test_a_plan_with_a_tolerance_shows_its_types_and_errors(tmp_path, show):
    feeds = [{"image": normal(1, 3, 8, 8, seed=seed)} for seed in range(4)]
    stretto.tune(classifier(), feeds, tolerance=0.1, routines=["cpu:int16"], threads=1).save(tmp_path / "narrow.onnx")
    page = show(report(tmp_path / "narrow.onnx"))
    assert "the tolerance is 0.1" in page.inner_text(".findings")
    assert page.locator("#precision rect.int16").count() > 0 and "no narrow routine" in page.inner_text("#precision")
