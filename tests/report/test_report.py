import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import flytekit
import pytest
import torch.distributed as dist
from flytekit import task
from selenium import webdriver
from selenium.webdriver.common.by import By

from flytekitplugins_elastic import Elastic, WorkerFailedError, checkpoint, log_metrics
from flytekitplugins_elastic.engine.protocol.events import Event
from flytekitplugins_elastic.engine.protocol.messages import Stop
from flytekitplugins_elastic.report.curves import Curves
from flytekitplugins_elastic.report.page import render
from flytekitplugins_elastic.report.reporter import Reporter
from flytekitplugins_elastic.report.timeline import Timeline
from flytekitplugins_elastic.system.log import logger

MARKUP = '</pre><img src=x onerror="document.title=1"><script>document.title=2</script>'


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu no-first-run disable-background-networking disable-component-update disable-sync"
    for flag in [
        *flags.split(),
        "host-resolver-rules=MAP * ~NOTFOUND",
        "window-size=1200,900",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@task(task_config=Elastic(nnodes=2, max_restarts=1), enable_deck=True)
def train(failures: int):
    dist.init_process_group("gloo")
    checkpoint.save(1, step=1)
    for step, value in enumerate([3, 2, float("nan"), 1, 1e308, -1e308]):
        log_metrics({MARKUP: value}, step)
    assert checkpoint.load() == 1  # The agent has now seen the save.
    dist.barrier()
    if dist.get_rank() == 1 and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < failures:
        print(f"last words {MARKUP}")
        raise ValueError(MARKUP)
    dist.barrier()


@pytest.mark.parametrize(("failures", "status"), [(1, "Succeeded"), (2, "Failed")])
def test_a_real_run_in_a_real_browser(browser, tmp_path, monkeypatch, capsys, failures, status):
    monkeypatch.setenv("FLYTE_ELASTIC_EVENTS", str(tmp_path / "run.jsonl"))
    with contextlib.suppress(WorkerFailedError):
        train(failures=failures)
    events = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    kinds = [event["kind"] for event in events if event["kind"] not in ("waiting", "stored")]
    assert kinds[:2] + kinds[-1:] == ["begin", "round", "end"]
    assert [kinds.count(kind) for kind in ("round", "checkpoint", "stop")] == [2, 2, failures]
    assert "1 restart cost" in capsys.readouterr().err
    assert any(deck.name == "Elastic" and status in deck.html for deck in flytekit.current_context().decks)

    browser.get((tmp_path / "run.html").as_uri())
    text = browser.find_element(By.TAG_NAME, "body").text
    for expected in (
        status,
        f"rank 1 on node-1 raised ValueError: {MARKUP}",
        "raise ValueError(MARKUP)",
        f"last words {MARKUP}",
    ):
        assert expected in text
    assert "step 1, memory" in text
    (curve,) = (each for each in browser.find_elements(By.TAG_NAME, "figure") if each.text.startswith(MARKUP))
    assert curve.find_elements(By.TAG_NAME, "path")[1].get_attribute("d").count("M") == 2, "a NaN is a gap"
    assert "memory of each node" in text
    assert status != "Failed" or re.search(r"Step 1, stored .* before the end, at /\S+/elastic/step-0+1-2-0", text)
    assert (browser.title, browser.find_elements(By.CSS_SELECTOR, "img, script, link")) == ("", [])
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert [lane.text for lane in browser.find_elements(By.CSS_SELECTOR, ".scroll .lane")] == ["node 0", "node 1"]
    (tmp_path / "frame.html").write_text('<iframe src="run.html" width="380" height="800"></iframe>')
    browser.get((tmp_path / "frame.html").as_uri())
    browser.switch_to.frame(0)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert max(label.size["height"] for label in browser.find_elements(By.CSS_SELECTOR, ".y span")) < 20
    assert max(row.size["height"] for row in browser.find_elements(By.TAG_NAME, "tr")) < 150


def story(nodes, rounds):
    """Each round starts for 1 s, keeps 7 s, loses 1 s and recovers for 1 s."""
    events = [Event("begin", 0, "")]
    for number in range(1, rounds + 1):
        at, names = 10 * (number - 1), [f"job-worker-{n}" for n in range(nodes) if n != (number - 1) % nodes]
        events += [
            Event("round", at, "", number, tuple(names)),
            Event("training", at + 1, "", number),
            Event("checkpoint", at + 8, "", number),
            Event("stop", at + 9, "", number, stop=Stop("lost", (f"job-worker-{number % nodes}",))),
        ]
    return Timeline([*events[:-1], Event("end", 10 * rounds, "", rounds)], now=0)


def test_goodput_and_costs():
    timeline = story(nodes=2, rounds=3)
    assert [each.cost for each in timeline.rounds] == [3, 3, None]
    assert timeline.goodput == (7 + 7 + 9) / 30


def test_a_program_that_keeps_its_own_checkpoints_is_charged_only_what_is_known(caplog):
    caplog.set_level("INFO", logger.name)
    events = [
        *(Event("begin", 0, ""), Event("round", 1, "", 1), Event("stop", 8, "", 1, stop=Stop("lost"))),
        *(Event("round", 8.1, "", 2), Event("training", 8.6, "", 2)),
    ]
    (reporter := Reporter(None)).record([*events, Event("end", 12, "", 2)])
    reporter.finish()
    assert "1 restart cost at least 0.60 s. How much work was done again is not known" in caplog.text
    assert "<b>unknown</b>goodput" in reporter.html()
    assert Timeline(events, now=1000).goodput == pytest.approx(0.9914), "a short first round hides little"


def test_goodput_leaves_out_steps_that_were_done_again():
    def round_of(number, at, first, last, resumed):
        """It takes a second for each step, and records every tenth save."""
        saves = [
            Event("checkpoint", at + step - first, "", number, step=step) for step in range(first + 10, last + 1, 10)
        ]
        start = [Event("round", at, "", number), *[Event("resumed", at, "", number, step=first)] * resumed]
        return [*start, *saves, Event("stop", at + last - first, "", number, stop=Stop("lost"))]

    begin, two = Event("begin", 0, ""), [*round_of(1, 0, 0, 40, False), *round_of(2, 40, 40, 60, True)]
    timeline = Timeline([begin, *two, *round_of(3, 60, 25, 65, True)[:-1]], now=100)
    assert (timeline.goodput, timeline.time_lost) == (65 / 100, 35)
    # In round 2, a second run begins after step 60. Round 3 goes on from that run's step 25, of 30.
    runs = [*two[:-1], *round_of(2, 60, 0, 30, False)[1:]]
    timeline = Timeline([begin, *runs, *round_of(3, 90, 25, 35, True)[:-1]], now=100)
    assert (timeline.goodput, timeline.time_lost) == (95 / 100, 5)


def test_it_stays_readable_with_200_nodes_and_500_restarts(browser, tmp_path):
    page = render(story(nodes=200, rounds=501), Curves())
    assert len(page) < 6_000_000
    (tmp_path / "large.html").write_text(page)
    browser.get((tmp_path / "large.html").as_uri())
    lanes = browser.find_elements(By.CSS_SELECTOR, ".scroll .lane")
    assert (len(lanes), lanes[10].text, lanes[10].size["height"] >= 20) == (200, "worker 10", True)
    assert browser.find_element(By.CSS_SELECTOR, "tr:nth-child(4) td:nth-child(3)").text == "worker 0-1, 3-199"
    width, window, height = browser.execute_script(
        "const b = document.body; return [b.scrollWidth, innerWidth, b.scrollHeight]"
    )
    assert width <= window
    assert height < 1400


def test_the_stored_sample_of_the_first_events_file_opens():
    """Never write this sample again: it stands for what users have stored."""
    lines = (Path(__file__).parents[1] / "data/events-211a14d.jsonl").read_bytes().splitlines()
    events = [Event.from_line(line) for line in lines]
    for line, event in zip(lines, events, strict=True):
        assert json.loads(line).items() <= json.loads(event.to_line()).items()
    timeline = Timeline(events, now=0)
    assert [each.stop and each.stop.stop for each in timeline.rounds] == [
        Stop("failure"),
        Stop("lost", ("node-1",)),
        None,
    ]
    assert all(event.text == f"saved step {event.step}" for event in events if event.kind == "checkpoint")
    assert ">node-1 is gone</td>" in render(timeline, Curves())
