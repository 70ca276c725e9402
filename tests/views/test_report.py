"""`--report`, in headless Chromium."""

import random

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

from pwflow.views.history import History
from pwflow.views.report.figures import Figures
from pwflow.views.report.payload import pack_run
from pwflow.views.status import Status
from tests.testbed.needs import need
from tests.views.browser import chromium, complaints, open_report, requests


@pytest.fixture(scope="module")
def browser():
    with chromium(need("chromium"), need("chromedriver", apt="chromium-driver")) as browser:
        yield browser


def show(browser, project, *args):
    project.run("--report", "report.html", *args)
    open_report(browser, project / "report.html")
    assert complaints(browser) == []
    assert requests(browser) == [(project / "report.html").as_uri()]


def find(browser, selector):
    return browser.find_element("css selector", selector)


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def click(browser, section, words):
    browser.find_element("xpath", f"//*[@id='{section}']//*[text()='{words}']").click()


def test_findings_sorting_charts_and_hostile_text(browser, finished):
    show(browser, finished)
    first, *others = texts(browser, ".finding")
    assert first.startswith("30 tasks failed, and 1 did not run.")
    assert any(text.startswith("wide (Workflowfile:3) asks for 4 cores and uses under 0.1") for text in others)
    assert any("asks for 1G of memory" in text for text in others)
    assert texts(browser, "#path td.name")[1:] == ["wide", "last"]
    assert texts(browser, "#retries td") == ["flaky", "exit status 1", "1"]

    for order in (sorted, lambda numbers: sorted(numbers, reverse=True))[::-1]:
        click(browser, "rules", "Done")
        done = list(map(int, texts(browser, "#rules td:nth-child(2)")))
        assert done == order(done) != done[::-1]
    click(browser, "attempts", "Attempt")
    assert texts(browser, "#attempts td")[0] == "flaky"
    click(browser, "rules", "part/{n}.txt")
    assert sorted(texts(browser, "#attempts td.name")) == [f"part/{n}.txt" for n in range(1, 6)]

    click(browser, "failures", "List the failed attempts, each with its log")
    assert finished.loud in texts(browser, "#attempts pre")[0]
    assert finished.loud in texts(browser, "#failures pre")[0]
    click(browser, "attempts", "All rules")
    click(browser, "attempts", "Show more")
    assert set(finished.hostile[:3]) <= set(texts(browser, "#attempts td.name"))
    assert f"{finished.hostile[0]}, ..." in texts(browser, ".legend span")
    assert browser.title.startswith("project: failed")
    assert len(texts(browser, "script")) == 2
    assert texts(browser, "img") == []

    def bins_of(colour):
        return browser.execute_script(
            f"return document.querySelector('.lanes').data[0].z[0].filter(z => z === {colour}).length"
        )

    lanes = find(browser, ".lanes .nsewdrag")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", lanes)
    row = browser.execute_script("return document.querySelector('.lanes').data[0].z[0]")
    x = round((row.index(0) + row.count(0) / 2 - 500) / 1000 * lanes.size["width"])
    ActionChains(browser).move_to_element_with_offset(lanes, x, 8 - lanes.size["height"] // 2).perform()
    WebDriverWait(browser, 30, 0.05).until(lambda _: find(browser, "#tip").text.startswith("wide\nok after"))
    ActionChains(browser, 50).click_and_hold().move_by_offset(15, 0).move_by_offset(10, 0).release().perform()
    WebDriverWait(browser, 30, 0.05).until(lambda _: bins_of(0) == 1000)
    assert (complaints(browser), requests(browser)) == ([], [])


def test_two_runs_side_by_side(browser, finished):
    show(browser, finished, "--compare", "2")
    assert "Tasks done 12 1 +1100%" in find(browser, "#compare").text
    assert "part/{n}.txt 5 1" in find(browser, "#compare").text
    assert len(texts(browser, ".js-plotly-plot")) == 4


def test_released_logs_leave_out_what_they_lack(browser, released):
    show(browser, released, "--run", "2", "--compare", "1")
    assert "complaint" in find(browser, "#failures").text
    assert texts(browser, "#path") == []
    assert "CPU efficiency" not in find(browser, "body").text


def test_a_run_with_no_attempts(browser, project):
    project.workflow('task("default")')
    project.run()
    show(browser, project)
    assert "Nothing stands out" in find(browser, "#findings").text


def test_names_and_logs_give_way_to_the_size_limit(finished, monkeypatch):
    monkeypatch.chdir(finished.path)
    history, chance = History(finished.logs()[-1].stem), random.Random(0)
    status = Status(history)
    history.finish(None)
    for attempt in history.attempts.values():
        attempt.task = chance.randbytes(1000).hex()
    figures = Figures(history, status)
    assert len(pack_run(figures, 10**6)) > 40_000
    assert len(pack_run(figures, 10_000)) < 10_000
