"""The page in headless Chromium."""

import io
import json

import numpy as np
import pytest
from matplotlib.image import imread
from selenium.webdriver import ActionChains, Keys

import tevent
from benchmarks import browser
from tests.analysis.runs import thin, write
from tests.cli.training import LOSS, train
from tests.runs import eventually
from tevent._core.recorder import Request
from tevent._store.firings import Firing
from tevent.report import write_report

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not browser.is_installed(), reason="needs chromium and chromedriver"),
]

HOSTILE = [
    "</script><script>window.broken=1</script>",
    "<img src=x onerror=window.broken=1>",
    "<a href='#x'>a</a><b>b</b>&lt;",
    "<!--<script>%{x}$runs",
    "__proto__",
]


class Page:
    def __init__(self, driver, path):
        self.driver, self.run = driver, driver.execute_script
        driver.get_log("performance")
        browser.open_page(driver, path)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.run(script, selector)

    def traces(self, selector):
        return self.run("return document.querySelector(arguments[0] + ' .plot').data", selector)

    def pointer_at(self, selector):
        area = self.find(f"{selector} .nsewdrag")
        self.run("arguments[0].scrollIntoView({block: 'center', behavior: 'instant'})", area)
        return ActionChains(self.driver, duration=0).move_to_element(area)

    def pixels(self, selector):
        self.pointer_at(selector)
        return imread(io.BytesIO(self.find(f"{selector} .nsewdrag").screenshot_as_png))[..., :3]


@pytest.fixture(scope="module")
def driver():
    with browser.chromium() as driver:
        driver.execute_cdp_cmd(
            "Emulation.setEmulatedMedia",
            {"features": [{"name": "prefers-color-scheme", "value": "light"}]},
        )
        yield driver


@pytest.fixture(autouse=True)
def no_script_fails_and_the_policy_blocks_nothing(driver):
    yield
    assert driver.get_log("browser") == []


@pytest.fixture(scope="class")
def page(request, driver, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    return Page(driver, write_report(request.cls.record(folder), folder / "report.html"))


class TestTwoRuns:
    @staticmethod
    def record(folder):
        def rows(step, broken):
            value = [1, np.nan if broken and step >= 30 else step]
            return [
                ("z_input_0", "input", [1, 0]),
                ("z_output_0", "output", [1, 2]),
                ("a_output_0", "output", value),
                ("Loss_output_0", "loss", 1 / (step + 1) + broken),
                ("gradient/Net_a.weight", "gradient", value),
                ("gradient/Net_z.weight", "gradient", value),
            ]

        good, bad = (
            write(folder / n, [rows(s, n == "bad") for s in range(40)]) for n in ("good", "bad")
        )
        spike = "a_output_0 is large"
        bad._run.store_firings(
            [Firing("Spike", s, "a_output_0", None, 2, 1, spike) for s in (20, 25)]
        )
        return [good, bad]

    def test_it_asks_for_nothing_but_itself(self, page):
        events = [json.loads(e["message"])["message"] for e in page.driver.get_log("performance")]
        requests = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        own = page.driver.current_url
        urls = {r["request"]["url"] for r in requests if r["documentURL"] == own}
        assert {url for url in urls if not url.startswith("data:")} == {own}

    def test_the_findings_come_first(self, page):
        assert page.texts("h2")[0] == "Findings"
        good, bad = page.texts("#findings .run")
        assert "healthy (finished, 40 saved steps of 40" in good
        assert "No recorded tensor is to blame" in good
        assert "a_output_0 held 1 NaN among 2 values at step 30" in bad
        assert "SpikeStep 20: a_output_0 is large1 more firing, up to step 25" in bad

    def test_a_finding_has_its_evidence_and_advice(self, page):
        assert "nonfinite" in page.texts(".tag")
        (trace,) = page.traces(".evidence")
        assert trace["x"] == trace["y"] == list(range(20, 30))
        assert (
            page.run("return document.querySelector('.evidence .plot').layout.shapes[0].x0") == 30
        )
        good, bad = page.texts("#findings .run")
        assert "Try: Look for a log" in bad and "Try: " not in good
        assert "learning_rate_zero: the learning rate is not recorded" in good

    def test_the_losses_are_overlaid(self, page):
        good, bad = page.traces("#loss")
        assert page.texts("#loss .legendtext") == ["good", "bad"]
        assert good["y"] == pytest.approx(1 / np.arange(1, 41), 1e-5)
        assert bad["y"] == pytest.approx(1 + 1 / np.arange(1, 41), 1e-5)

    def test_heat_maps_are_in_order_of_execution_with_nan_marked(self, page):
        assert page.texts("#heat-output .ytick") == ["z_output_0", "a_output_0"]
        assert page.texts("#heat-gradient .ytick") == ["Net_a.weight", "Net_z.weight"]
        sizes, marks = page.traces("#heat-output")
        assert sizes["z"][0] == pytest.approx([np.log10(2.5) / 2] * 40, 1e-5)
        assert marks["z"] == [[None] * 40, [None] * 30 + [1] * 10]
        page.find("#heat-run option").click()
        assert page.traces("#heat-output")[1]["z"] == [[None] * 40] * 2

    def test_a_search_and_the_arrow_keys_choose_the_chart(self, page):
        assert page.texts("#tensor-name") == ["a_output_0"]
        page.find("#search").send_keys("WEIGHT net")
        eventually(lambda: page.texts("#tensor-name") == ["gradient/Net_a.weight"])
        assert page.texts("#results button") == ["gradient/Net_a.weight", "gradient/Net_z.weight"]
        page.find("#search").send_keys(Keys.ARROW_DOWN)
        assert page.texts("#tensor-name") == ["gradient/Net_z.weight"]
        assert page.traces("#tensor-charts")[-1]["x"] == list(range(30, 40))  # the marks of NaN

    def test_dragging_zooms_every_chart(self, page):
        ranges = "return [...document.querySelectorAll(':not(.evidence) > .plot')]"
        ranges += ".map(p => p.layout.xaxis.range)"
        page.pointer_at("#loss").click_and_hold().move_by_offset(200, 0).release().perform()
        eventually(page.find("#reset").is_displayed)
        ((first, last),) = set(map(tuple, page.run(ranges)))
        assert 19 < first < last < 30
        page.pointer_at("#loss").double_click().perform()
        eventually(lambda: not page.find("#reset").is_displayed())
        assert set(map(tuple, page.run(ranges))) == {(-0.5, 39.5)}


class TestTrainingWithValidation:
    @staticmethod
    def record(folder):
        config = {"rate": 0.1, **{text: text for text in HOSTILE}, **{f"k{n}": n for n in range(9)}}
        return tevent.create_trial(train(folder / "run", config=config))

    def test_validation_lies_over_training(self, page):
        lines = {trace["name"]: trace for trace in page.traces("#loss") if "name" in trace}
        assert (lines["TRAIN"]["x"], lines["TRAIN"]["y"]) == ([0, 1, 2, 3], [2, 5, None, 1.5])
        assert (lines["EVAL"]["x"], lines["EVAL"]["y"]) == ([2, 4], [30, 6])
        assert page.texts("#loss .hint") == [f"{LOSS}, by train step"]
        marked = "return document.querySelector('#loss .plot').layout.shapes.map(s => s.x0)"
        onsets = page.run("return runs[0].findings.map(f => f.place)")  # its ReLU is dead too
        assert set(page.run(marked)) == {2, *onsets}
        assert "at train step 2 (global step 5) on worker_0" in page.texts("#findings")[0]

    def test_the_config_is_text(self, page):
        assert page.texts(".setting")[:6] == ["rate=0.1", *(f"{t}={t}" for t in HOSTILE)]
        assert "3 more settings" in page.texts("summary")
        assert page.run("return [window.broken, document.scripts.length]") == [None, 3]

    def test_layers_are_found_by_class(self, page):
        page.find("#layer-filter").send_keys("relu")
        eventually(lambda: page.texts("#heat-output .ytick") == ["1_output_0"])
        page.find("#search").send_keys("relu output")
        eventually(lambda: page.texts("#tensor-facts") == ["output of layer 1 (ReLU)"])


class TestHostileNames:
    @staticmethod
    def record(folder):
        names = [*HOSTILE, "\x1b[31m\u202e"]
        rows = [(name, "output", [1, 2]) for name in names] + [(HOSTILE[2] + "2", "loss", np.nan)]
        write(folder / "run", [rows])
        trials = [tevent.create_trial(folder / "run", name=name) for name in HOSTILE[:3]]
        trials[0]._run.store_firings([Firing(HOSTILE[1], 0, HOSTILE[0], None, 1, 1, HOSTILE[0])])
        return trials

    def test_they_stay_text(self, page):
        assert page.texts("#results button")[:6] == [*HOSTILE, "\\u{1b}[31m\\u{202e}"]
        assert page.texts("#findings h3") == page.texts("#loss .legendtext") == HOSTILE[:3]
        assert page.texts("#heat-output .ytick")[2:5] == HOSTILE[2:]
        assert HOSTILE[1] in page.texts(".tag")
        assert page.driver.title.startswith(HOSTILE[0])
        page.find("#layer-filter").send_keys("onerror")
        eventually(lambda: len(page.texts("#heat-output .ytick")) == 1)
        page.pointer_at("#heat-output").move_by_offset(2, 2).perform()
        eventually(lambda: page.texts("#tooltip")[0].startswith(HOSTILE[1] + "\n"))
        page.pointer_at("#heat-output").click().perform()
        eventually(lambda: page.texts("#tensor-name") == [HOSTILE[1]])
        assert page.texts("a, img, .plot tspan") == []
        assert page.run("return [window.broken, document.scripts.length]") == [None, 3]


class TestMoreCellsThanPixels:
    @staticmethod
    def record(folder):
        requests = [Request(f"layer{n}_output_0", "output") for n in range(400)]
        values = np.ones((400, 1))
        with tevent.Hook(folder / "run") as hook:
            for step in range(700):
                hook.begin_step()
                values[:] = 1
                values[124], values[301] = (
                    (1e4 if step == 333 else 1),
                    (np.nan if step == 599 else 1),
                )
                for request, value in zip(requests, values, strict=True):
                    hook.session.sink.record(request, value)
        return tevent.create_trial(folder / "run")

    def test_one_spike_and_one_nan_reach_the_screen_in_their_places(self, page):
        pixels = page.pixels("#heat-output") * 255
        for colour, place in (((253, 231, 37), (124, 333)), ((224, 35, 78), (301, 599))):
            found = np.argwhere(np.abs(pixels - colour).max(axis=2) < 20)
            assert 4 <= len(found) <= 40
            assert found.mean(axis=0) / pixels.shape[:2] * (400, 700) == pytest.approx(
                place, abs=12
            )


class TestAThinnedRun:
    @staticmethod
    def record(folder):
        steps = [[("loss", "loss", 1), ("a_output_0", "output", [1, 2])]] * 40
        return write(folder / "run", thin(steps, output=16))

    def test_what_the_budget_left_out_is_blank(self, page):
        sizes, _ = page.traces("#heat-output")
        assert sizes["x"] == [-0.5, *np.arange(0.5, 8), 15.5, 16.5, 31.5, 32.5]
        assert [z is None for z in sizes["z"][0][7:]] == [False, True, False, True, False]
        assert "strides were up to 16 for outputs" in page.texts("#findings")[0]

    def test_no_line_joins_its_records(self, page):
        page.run("chooseTensor('a_output_0')")
        assert {trace["mode"] for trace in page.traces("#tensor-charts")} == {"markers"}
        assert page.traces("#loss")[0]["mode"] == "lines"


class TestASeam:
    @staticmethod
    def record(folder):
        for _ in range(2):
            with tevent.Hook(folder / "run", resume=True) as hook:
                for _ in range(5):
                    hook.begin_step()
                    hook.save_scalar("loss", 1.0)
        return tevent.create_trial(folder / "run")

    def test_it_is_told_and_drawn(self, page):
        assert "No rule judges across the seam at step 5" in page.texts("#findings")[0]
        lines = "return document.querySelector('#loss .plot').layout.shapes.map(s => s.x0)"
        assert page.run(lines) == [4.5]


class TestAnEmptyRun:
    @staticmethod
    def record(folder):
        tevent.Hook(folder / "run").close()
        return tevent.create_trial(folder / "run")

    def test_it_says_what_to_record(self, page):
        assert "nothing is recorded" in page.texts("#findings")[0]
        assert "register_loss" in page.texts("#loss")[0]
        assert "save_all=True" in page.texts("#heat-output")[0]
