"""`--report`, in headless Chromium."""

import json
import random
import re
from bisect import bisect

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

from pwflow.views.history import History
from pwflow.views.report import Figures, pack_run
from pwflow.views.status import RunStatus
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
    # Under load `wide` is neither the largest rule, which has the first colour, nor much of the run. So it is found by
    # its frame, the second on the critical path.
    cells, frames = browser.execute_script("return document.querySelector('.lanes').data.slice(0, 2)")
    start, end = sorted(zip(frames["x"][::6], frames["x"][1::6], strict=True))[1]
    middle = bisect(cells["x"], (start + end) / 2)
    colour = cells["z"][0][middle]
    before = bins_of(colour)
    x = round((middle - 500) / 1000 * lanes.size["width"])
    ActionChains(browser).move_to_element_with_offset(lanes, x, 8 - lanes.size["height"] // 2).perform()
    WebDriverWait(browser, 30, 0.05).until(lambda _: find(browser, "#tip").text.startswith("wide\nok after"))
    ActionChains(browser, 50).click_and_hold().move_by_offset(15, 0).move_by_offset(10, 0).release().perform()
    WebDriverWait(browser, 30, 0.05).until(lambda _: bins_of(colour) > before)
    assert (complaints(browser), requests(browser)) == ([], [])


def test_a_cluster_run_with_waits_a_task_on_two_hosts_and_unmeasured_memory(browser, project):
    def attempt(number, start, end, usage=None, **fields):
        names = {"id": number, "task": f"t{number}", "host": "node10", "attempt": 1}
        started = {"event": "attempt_started", "node": number, "cores": 1, "mem": 8 << 30}
        ended = {"event": "attempt_ended", "cause": "ok", "cpu_us": (end - start) * 10**6}
        return [(start, started | names | fields), (end, ended | names | (usage or {}))]

    events = [
        (0, {"event": "run_started", "targets": []}),
        (0, {"event": "rule", "rule": 0, "label": "t*", "place": ""}),
        (0, {"event": "tasks", "first": 0, "rules": [0] * 3, "needs": [[], [0], [1]]}),
        (0, {"event": "job_submitted", "pool": "p", "job": "1"}),
        (40, {"event": "job_started", "pool": "p", "job": "1"}),
        *((40, {"event": "host_up", "host": host, "cores": 4, "mem": 0}) for host in ("node10", "node9")),
        *attempt(0, 40, 50, {"peak_mem": 3 << 20}),
        *attempt(1, 50, 60),
        (80, {"event": "staged", "bytes": 5 << 30, "seconds": 25}),
        *attempt(2, 80, 100, hosts=["node10", "node9"], host_cores=[1, 4]),
    ]
    project.write(".pwflow/runs/r.jsonl", "".join(json.dumps(e | {"time": 1e9 + time}) + "\n" for time, e in events))
    show(browser, project)
    found = "\n".join(texts(browser, ".finding"))
    assert "For 40s, 40% of the run, no task ran while batch jobs were queued" in found
    assert "For 20s, 20% of the run, no task ran while files were copied" in found
    assert "of memory" not in found
    assert texts(browser, "#hosts td.name") == ["node9", "node10"]
    assert "node10 and 1 more" in texts(browser, "#attempts td")
    last_cells = browser.execute_script("return document.querySelector('.lanes').data[0].z.map(row => row[900])")
    assert last_cells == [0, None, 0]
    cores = browser.execute_script("return document.querySelector('.cores').data.map(t => [t.name, t.y[360]])")
    assert round(cores[0][1]) == 5
    assert {"jobs queued", "files being copied"} < {name for name, _ in cores}


def test_two_runs_side_by_side(browser, finished):
    show(browser, finished, "--compare", "2")
    assert "Tasks done 12 1 +1100%" in find(browser, "#compare").text
    assert "part/{n}.txt 5 1" in find(browser, "#compare").text
    assert len(texts(browser, ".js-plotly-plot")) == 4


def test_the_first_releases_logs_are_reported_whole(browser, released):
    show(browser, released, "--run", "2", "--compare", "1")
    assert "complaint" in find(browser, "#failures").text
    assert "The longest chain" in find(browser, "#path").text
    assert "CPU efficiency" in find(browser, "body").text


def test_a_run_with_no_attempts(browser, project):
    project.workflow('task("default")')
    project.run()
    show(browser, project)
    assert "Nothing stands out" in find(browser, "#findings").text


def test_names_and_logs_give_way_to_the_size_limit(finished, monkeypatch):
    monkeypatch.chdir(finished.path)
    log, chance = finished.logs()[-1], random.Random(0)
    log.write_text(re.sub('"task":"[^"]*"', lambda _: f'"task":"{chance.randbytes(1000).hex()}"', log.read_text()))
    history = History(log.stem)
    status = RunStatus(history)
    history.finish(None)
    figures = Figures(history, status)
    assert len(pack_run(figures, 10**6)) > 40_000
    assert len(pack_run(figures, 10_000)) < 10_000
