"""The explorer in a saved file, with no kernel and no network."""

import re
from dataclasses import replace
from functools import cache
from itertools import combinations
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect
from torch import nn

import pipeviz as pv
from pipeviz.trace.explanations import explain_plumbing
from pipeviz.views.drawing.theme import THEMES
from tests.browser.explorer import Driver
from tests.trace.helpers import gap_words, measured, task_words
from tests.views import recordings

NASTY = '</script><b>$x$ "{other}" \\ <img src=x>'


@cache
def explorer_of(trace):
    return pv.explore(trace)


@pytest.fixture
def show(new_page, tmp_path):
    def open_file(trace=None, **options):
        path = explorer_of(trace or recordings.recorded()).save(tmp_path / "run.html")
        page = new_page(**options)
        page.goto(path.as_uri())
        return Driver(page)

    return open_file


def rgb(theme, role):
    return [*bytes.fromhex(THEMES[theme][role][1:]), 255]


def test_the_graph_is_whole_and_legible_in_a_notebooks_column(show):
    ui = show(viewport={"width": 900, "height": 900})
    scale = ui.diagram.locator("svg").evaluate("svg => svg.getScreenCTM().a")
    assert scale > 0.85
    assert ui.diagram.evaluate("card => card.scrollWidth <= card.clientWidth")


def test_stepping_and_playing(show):
    ui = show()
    ui.expect(time=21, selection="", axis="clock")
    ui.click("next clock")
    ui.expect(time=0)
    ui.press("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft")
    ui.expect(time=2)
    expect(ui.panel).to_contain_text("3 of 3 stages at work")
    ui.click("previous clock")
    expect(ui.panel).to_contain_text("Stage 2 waits for the pipeline to fill")
    ui.press("Home", "Shift+ArrowRight")
    ui.expect(selection="0F0")
    ui.click("next event")
    expect(ui.panel).to_contain_text("A checkpoint keeps only the input")
    ui.click("previous event")
    ui.expect(selection="0F0")

    ui.click("play")
    ui.page.wait_for_function("document.querySelector('.pv-explorer').dataset.time > 0.5")
    ui.press(" ")
    paused = ui.time
    ui.page.wait_for_timeout(100)
    assert ui.time == paused
    ui.scrub(20)
    ui.press(" ")
    ui.expect(time=21)
    expect(ui.root.get_by_role("button", name="play")).to_be_visible()


def read_every_event(ui, count):
    """Step through a run by event, and collect each selection with the panel's text."""
    return dict(
        ui.root.evaluate(
            """async (root, count) => {
              const seen = [];
              while (seen.length < count) {
                root.querySelector('[aria-label="next event"]').click();
                await new Promise(requestAnimationFrame);
                seen.push([root.dataset.selection, root.querySelector(".pv-panel").textContent]);
              }
              return seen;
            }""",
            count,
        )
    )


@pytest.mark.parametrize(("schedule", "axis"), [(None, "clock"), ("zb_h1", "measured")])
def test_every_event_is_met_once_and_reads_as_python_wrote_it(show, schedule, axis):
    trace = recordings.recorded(2, 2, (("enc1", 0, 1),), schedule)
    ui = show(trace)
    ui.click(axis)
    expected = task_words(trace, axis)
    for at, event in enumerate(trace.run.events):
        if not event.action:
            expected[f"event {at}"] = [each.text() for each in explain_plumbing(trace.run, event)]
    seen = read_every_event(ui, len(expected))
    assert seen.keys() == expected.keys()
    for name, sentences in expected.items():
        assert all(sentence in seen[name] for sentence in sentences), seen[name]


def test_every_bubble_can_be_clicked_for_its_reason(show):
    ui, trace = show(), recordings.recorded()
    for gap, (headline, reason) in zip(
        trace.summary().gaps, gap_words(trace).values(), strict=True
    ):
        ui.click_timeline((gap.start + gap.end) / 2, gap.rank)
        expect(ui.panel).to_contain_text(headline + reason)
    ui.expect(selection="idle at the end of rank 2")
    ui.panel.get_by_role("button", name="B0 on stage 0").first.click()
    ui.expect(selection="0B0", time=19)


def test_a_task_shows_its_neighbours_layers_and_operators(show):
    ui = show()
    ui.click_timeline(10.5, rank=1)
    ui.expect(selection="1R2", time=10)
    for words in "Waited for B3 on stage 1", "Unblocks B2 on stage 1.", "float32 [2, 4] · 32 B":
        expect(ui.panel).to_contain_text(words)
    expect(ui.diagram.locator("rect.pv-selected")).to_have_attribute("data-task", "1F2")
    ui.click("show source")
    expect(ui.diagram).to_contain_text("def forward(self, input)")
    ui.click("open its ops")
    for words in "AddmmBackward0", "weight", "RecomputeBackward":
        expect(ui.diagram).to_contain_text(words)

    # Micro-batch 2 borrows the layout of micro-batch 1, and must still keep its own times.
    operator = ui.diagram.locator("rect", has_text="AddmmBackward0")
    for time, phase in (2, "future"), (3, ""), (10, ""), (12, "B"), (13, "passed"):
        ui.scrub(time)
        expect(operator).to_have_attribute("data-phase", phase)


def test_the_graph_grows_and_then_the_gradient_travels(show):
    ui = show()
    ui.scrub(1)
    begun = {task: phase for task, phase in ui.phases().items() if phase != "future"}
    assert begun == {"0F0": "", "0F1": "F", "1F0": "F"}
    expect(ui.diagram.locator(".pv-badges text")).to_have_text(["1"])
    expect(ui.panel).to_contain_text(
        "of micro-batch 0, to stage 2, holds float32 [2, 4], with 1 life left"
    )
    ui.scrub(10)
    moving = {task: phase for task, phase in ui.phases().items() if phase}
    assert moving == {"2F3": "passed", "1F3": "passed", "0F3": "B", "1F2": "R", "2F2": "B"}
    expect(ui.panel).to_contain_text("of micro-batch 3, to stage 2, holds the skip’s gradient")

    ui.diagram.locator('text[data-task="2F2"]').first.click()
    ui.expect(selection="2B2", time=9)
    ui.click("plumbing")
    ui.diagram.locator('text[data-task="1F3"]', has_text="Copy").click()
    expect(ui.panel).to_contain_text("The gradient is copied back to stage 0")


@pytest.mark.parametrize("view", ["memory", "portals"])
def test_charts_share_the_cursor_and_the_selection(show, view):
    ui = show()
    ui.click(view)
    task = ui.diagram.locator('rect[data-body][data-task="0B3"]')
    spot = task.bounding_box()
    task.dispatch_event("click")
    ui.expect(selection="0B3", time=10)
    expect(task).to_have_class("pv-selected")
    assert ui.diagram.locator(".pv-cursor").bounding_box()["x"] == pytest.approx(spot["x"], abs=3)


def test_the_critical_path_and_a_followed_microbatch_stand_out(show):
    ui, trace = show(), recordings.recorded()

    def lit():
        solid = (t for t in trace.tasks() if ui.colour_at(t.start + 0.12, t.rank)[3] == 255)
        return {task.action for task in solid}

    ui.click("critical path")
    assert lit() == {task.action for task in trace.summary().critical_path}
    ui.click("critical path")
    ui.root.get_by_label("follow a micro-batch").select_option("1")
    ui.settle()
    assert lit() == {task.action for task in trace.tasks() if task.action.microbatch == 1}
    expect(ui.diagram.locator("rect[data-body]:not(.pv-aside)")).to_have_count(3)
    ui.click("next event")
    expect(ui.panel).to_contain_text("micro-batch 1")


def test_zooming_and_panning(show):
    ui = show()
    ui.scrub(10)
    ui.click("zoom in")
    assert ui.window == (5, 15.5)
    ui.timeline.drag_to(
        ui.timeline, source_position=ui.point(12, 0, 3), target_position=ui.point(9, 0, 3)
    )
    ui.settle()
    assert ui.window == pytest.approx((8, 18.5), abs=0.05)
    ui.click_timeline(17.5, rank=1)
    ui.expect(selection="1B0")
    ui.press("Home")
    assert ui.window[0] == 0
    ui.click("fit the run")
    ui.timeline.hover()
    ui.page.keyboard.down("Control")
    ui.page.mouse.wheel(0, -40)
    expect(ui.timeline).not_to_have_attribute("data-window", "0 21")


def test_switching_axis_and_pass(show):
    real, other = (
        recordings.recorded(),
        pv.simulate(pv.Schedule.named("zb_v", ranks=2, microbatches=4)),
    )
    ui = show(pv.Trace([other.run, real.run]))
    ui.click_timeline(10.5, rank=1)
    ui.click("projected")
    ui.expect(axis="projected", selection="1R2")
    assert ui.time == next(t.start for t in real.tasks("projected") if str(t.action) == "1R2")
    ui.root.get_by_label("pass", exact=True).select_option("0")
    ui.expect(time=25, selection="")
    expect(ui.root).to_contain_text("simulated")
    expect(ui.root.get_by_role("button", name="measured")).to_be_hidden()


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_it_follows_the_theme_fits_a_column_and_labels_its_controls(show, theme):
    ui = show(color_scheme=theme, viewport={"width": 900, "height": 900})
    assert ui.colour_at(0.15, rank=0) == rgb(theme, "forward")
    assert ui.page.evaluate("document.documentElement.scrollWidth") == 900
    assert ui.diagram.evaluate("el => el.scrollWidth <= el.clientWidth")
    for role in "button", "slider", "combobox":
        assert ui.root.get_by_role(role).count() > 0
        for line in ui.root.aria_snapshot().splitlines():
            assert not line.strip().startswith(f"- {role}") or f'{role} "' in line


def test_every_view_saves_as_an_svg_that_stands_alone(show):
    ui = show(color_scheme="dark")
    ui.scrub(10)

    def saved(name):
        with ui.page.expect_download() as download:
            ui.click(name)
        text = download.value.path().read_text(encoding="utf-8")
        assert "var(--" not in text
        return "".join(ElementTree.fromstring(text).itertext())

    assert "B3" in saved("save the timeline as SVG")
    views = {
        "tasks": "R2",
        "plumbing": "Recompute",
        "ops": "TanhBackward0",
        "memory": "peak",
        "portals": "enc1",
    }
    for view, words in views.items():
        ui.click(view)
        assert words in saved("save the diagram as SVG")


def test_a_saved_graph_hides_what_the_page_hides(show, new_page, tmp_path):
    ui = show(recordings.recorded(2, 2, (), "1f1b"))
    ui.scrub(2)  # 1R0 runs, in the box that 1F0 made at clock 1
    with ui.page.expect_download() as download:
        ui.click("save the diagram as SVG")
    download.value.save_as(tmp_path / "graph.svg")
    saved = new_page()
    saved.goto((tmp_path / "graph.svg").as_uri())
    for place in ui.diagram, saved:
        expect(place.locator('text[data-task="1F0"]:visible')).to_have_text([re.compile("R0$")])


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_faded_box_keeps_a_label_that_can_be_read(show, theme):
    ui = show(color_scheme=theme)
    ui.scrub(0)
    label = ui.diagram.locator('text[data-task="2F3"]')
    expect(label).to_have_css("fill", "rgb({}, {}, {})".format(*rgb(theme, "muted")))
    assert float(label.evaluate("label => getComputedStyle(label).opacity")) > 0.5


def test_badges_cover_neither_each_other_nor_a_portal(show):
    ui = show(recordings.recorded(skips=(("far", 0, 2), ("near", 0, 1))))
    ui.scrub(2)
    badges = ui.diagram.locator(".pv-badges rect").all()
    ports = ui.diagram.locator('rect[data-nodes][fill*="blue"], rect[data-nodes][fill*="orange"]')
    assert len(badges) == 4 and ports.count() == 16
    for one, other in combinations([each.bounding_box() for each in badges + ports.all()], 2):
        assert any(
            one[at] + one[size] <= other[at] or other[at] + other[size] <= one[at]
            for at, size in (("x", "width"), ("y", "height"))
        )


def test_names_stay_text(show):
    model = nn.Sequential()
    model.add_module(NASTY, recordings.layer(stashes=[NASTY]))
    model.add_module("last", recordings.layer(pops=[NASTY]))
    ui = show(pv.Trace([replace(recordings.record(model, 1).run, schedule=NASTY)]))
    ui.click_timeline(0.5, rank=0, ranks=2)
    expect(ui.panel).to_contain_text(f"It stashes “{NASTY}” through a portal.")
    for view in "tasks", "plumbing", "ops", "portals", "source":
        ui.click(view)
        expect(ui.diagram).to_contain_text("</script><b>")
        assert ui.root.locator("img, script").count() == 0


def test_handmade_code_steps_by_event(show):
    ui = show(recordings.handmade())
    expect(ui.timeline).to_be_hidden()
    ui.press("ArrowRight")
    expect(ui.panel).to_contain_text("The blue portal hides the tensor")
    expect(ui.diagram.locator("rect", has_text="ForkBackward")).to_have_attribute(
        "data-phase", "future"
    )
    ui.press(*["ArrowRight"] * 5)
    expect(ui.diagram.locator("rect", has_text="ForkBackward")).to_have_attribute("data-phase", "B")


def test_a_failed_run_says_where(show):
    ui = show(recordings.failed())
    expect(ui.root.get_by_role("alert")).to_contain_text("Failed in 1F2")
    ui.click_timeline(3.5, rank=1)
    expect(ui.panel).to_contain_text("Stage 1 fails in F2")


@pytest.mark.parametrize(
    "make",
    [
        pv.Trace,
        lambda: recordings.forward_only(grad=False),
        lambda: measured(("0F0", 0, 0), source="profiler"),
        lambda: measured(
            ("0F0", 0, 1), ("0B0", 1, 2), ("0B0", 3, 4), ranks=[1], source="distributed"
        ),
    ],
    ids=["empty", "no graph", "no duration", "idle rank and second backward"],
)
def test_odd_runs_survive_every_key(show, make):
    trace = make()
    ui = show(trace)
    for axis in ["clock", "measured"] if trace.runs else []:
        ui.click(axis)
        assert len(read_every_event(ui, len(trace.events))) == len(trace.events)
        ui.press("End")
    for key in [
        " ",
        " ",
        "ArrowRight",
        "ArrowDown",
        "ArrowDown",
        "c",
        "f",
        "+",
        "ArrowLeft",
        "0",
        "Escape",
    ]:
        ui.press(key)
    ui.press("End")
    expect(ui.panel).to_contain_text("The whole run")


def test_a_large_trace_blends_and_zooms_down_to_single_tasks(show):
    trace = pv.simulate(pv.Schedule.named("1f1b", ranks=32, microbatches=256))
    ui = show(trace)
    task = trace.tasks()[len(trace.tasks()) // 2]
    assert ui.colour_at(task.start, task.rank, ranks=32)[3] > 0
    ui.scrub(int(task.start))
    ui.press(*"+" * 5)
    ui.click_timeline(task.start + 0.5, task.rank, ranks=32)
    ui.expect(selection=task.action)
