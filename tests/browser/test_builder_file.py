"""The builder's page with no Python behind it."""

import random
from itertools import pairwise

import pytest
from playwright.sync_api import expect

import pipeviz as pv
from pipeviz.puzzles import find_puzzle
from pipeviz.schedules.hints import find_hint
from pipeviz.trace.wording import format_time
from pipeviz.views.bundle import web_page
from tests.browser.builder import click, placed, sees

# Takes each step, then asks for a hint, and reports all that the page shows.
PLAY = """(root, steps) => steps.map((step) => {
  const all = (selector) => [...root.querySelectorAll(selector)];
  const press = (text) =>
    all("button").find((each) => (each.ariaLabel ?? each.textContent) === text).click();
  const said = () => root.querySelector("[role=status]").textContent;
  press(step);
  const answer = said();
  const starts = all(".pv-builder-task:not(.pv-builder-ghost)").map(({ dataset }) => dataset);
  const ready = all("[data-state=ready]").map((each) => each.dataset.action);
  press("hint");
  return { answer, ready, hint: said(), starts: starts.map(({ task, start }) => [task, +start]) };
})"""


def open_free_play(page, folder, *builders):
    """What a notebook saves of these builders, whose cap and backward can still be chosen."""
    path = folder / "notebook.html"
    path.write_text(web_page("", "".join(b._fallback()[1] for b in builders)), encoding="utf-8")
    page.goto(path.as_uri())
    return page.locator(".pv-builder")


def open_saved(page, folder, builder, **options):
    page.goto(builder.save(folder / "homework.html", **options).as_uri())
    return page.locator(".pv-builder")


def random_builder(rng):
    ranks, layout = rng.randint(1, 3), rng.choice(["line", "loop", "v"])
    held = 1 if layout == "line" else 2
    each = [[rng.choice([0, 0.1, 0.7, 1, 2]) for _ in range(ranks * held)] for _ in "FIW"]
    uneven = pv.Costs(*each, rng.choice([0, 0.3]), unit=rng.choice(["clocks", "seconds"]))
    cap, costs = rng.choice([None, held, held + 1, held + 2]), rng.choice([None, uneven])
    return pv.builder(ranks, rng.randint(2, 3), layout=layout, memory_cap=cap, costs=costs)


def random_game(builder, rng):
    """Steps, legal or not, each with the board after it, its refusal, and Python's hint."""
    while builder._draft.open:
        draft, refusal = builder._draft, None
        offered = draft.to_do(builder.split_backward)
        ready, luck = list(filter(draft.is_ready, offered)), rng.random()
        if luck < 0.1:
            builder.split_backward = not builder.split_backward
            step = "I + W" if builder.split_backward else "B"
        elif luck < 0.15 or not ready:
            step = "undo"
            builder.undo()
        else:
            move = rng.choice(offered if luck < 0.3 else ready)
            step, refusal = str(move), draft.why_not(move)
            builder.place(*[] if refusal else [move])
        draft, split = builder._draft, builder.split_backward
        ready = {str(action) for action in draft.to_do(split) if draft.is_ready(action)}
        yield step, draft, ready, refusal, find_hint(draft, split, builder._puzzle.guides)


def test_the_page_plays_random_games_as_python_does(page, tmp_path):
    rng, seen = random.Random(1), set()
    builders = [random_builder(rng) for _ in range(12)]
    roots = open_free_play(page, tmp_path, *builders)
    page.evaluate("document.body.style.display = 'none'")  # layout would take most of the time
    for number, builder in enumerate(builders):
        game = [turn for _, turn in zip(range(36), random_game(builder, rng), strict=False)]
        shown = roots.nth(number).evaluate(PLAY, [step for step, *_ in game])
        for (_, draft, ready, refusal, hint), on_page in zip(game, shown, strict=True):
            assert dict(on_page["starts"]) == {str(a): span[0] for a, span in draft.spans.items()}
            assert set(on_page["ready"]) == ready
            assert on_page["answer"] == refusal or not refusal
            if hint:
                time = format_time(hint.makespan, builder._puzzle.costs.unit)
                assert on_page["hint"].startswith(f"Try {hint.action}:")
                assert on_page["hint"].endswith(f"finish in {time}.")
            else:
                assert on_page["hint"].startswith("The schedule" if draft.open else "Finished")
            seen.add("refusal" if refusal else "hint" if hint else on_page["hint"][:2])
    assert seen == {"refusal", "hint", "Th", "Fi"}


def test_free_play_explains_and_scores(page, tmp_path):
    builder = open_free_play(page, tmp_path, pv.builder(2, 2))
    message, cap = builder.get_by_role("status"), builder.get_by_label("memory cap")
    click(builder, "0F0 1F0")
    sees(message, "Rank 1 idles 1 clock, waiting for 0F0")
    click(builder, "0F1")
    cap.select_option("1")
    sees(message, "Undo first")
    expect(cap).to_have_value("")

    builder.get_by_role("button", name="start again").click()
    cap.select_option("1")
    expect(builder.locator("tr", has_text="over the cap")).to_have_count(4)
    builder.get_by_role("button", name="undo").click()
    assert placed(builder) == ["0F0", "0F1", "1F0"]
    expect(cap).to_have_value("2")

    click(builder, "1B0 0B0 1F1 1B1 0B1")
    sees(
        message, "9 clocks: as fast as GPipe, 1F1B; slower than ZB-H1, ZB-H2. This is exactly 1F1B"
    )
    expect(builder.locator("tr", has_text="Yours").get_by_role("cell")).to_have_text(
        ["", "9", "33.3%", "2"]
    )
    first, last = (builder.locator(f'[data-task="{a}"]').bounding_box() for a in ("0F0", "0B1"))
    assert round((last["x"] - first["x"]) / first["width"]) == 7


def test_a_saved_puzzle_is_solved_by_keyboard_and_handed_in(page, new_page, tmp_path):
    source = pv.builder(1, 2, layout="v", memory_cap=3, split_backward=True)
    builder, keys = open_saved(page, tmp_path, source), page.keyboard
    focused = page.locator(":focus")
    for key, action in [("ArrowRight", "0F0"), ("ArrowRight", "0F1"), ("ArrowRight", "0F0")]:
        keys.press(key)
        expect(focused).to_have_attribute("data-action", action)
    for key, action in [("Enter", "0F1"), ("ArrowDown", "1F0"), ("Shift+ArrowRight", "1F1")]:
        keys.press(key)
        expect(focused).to_have_attribute("data-action", action)
    keys.press("Enter")
    sees(builder, "Place 0F1 first")
    expect(builder.locator(".pv-builder-choice[tabindex='0']")).to_have_count(1)
    keys.press("U")
    sees(builder, "0 placed")

    for _ in range(12):
        keys.press("H")
        keys.press("Enter")
    sees(builder, "which is par")
    expect(focused).to_have_class("pv-builder-choice")

    other = new_page()
    other.goto(page.url)
    sees(other.locator(".pv-builder"), "which is par")
    page.reload()
    with page.expect_download() as download:
        builder.get_by_role("button", name="download CSV").click()
    assert download.value.suggested_filename == "homework.csv"
    answer = pv.Schedule.from_csv(download.value.path())
    assert find_puzzle(tmp_path / "homework.html").judge(answer).solved


def test_a_link_cannot_break_the_rules_and_a_dead_end_names_the_way_back(page, tmp_path):
    builder = open_saved(page, tmp_path, pv.builder(1, 3, layout="v", memory_cap=3))
    address = page.url
    page.goto(f"{address}#moves=0F0.1F0.1I0.0F1.0F2.nonsense&cap=99&split=1")
    sees(builder, "were left out")
    assert placed(builder) == ["0F0", "1F0", "0F1"]
    expect(builder.get_by_role("button", name="I + W")).to_have_count(0)

    page.goto(f"{address}#moves=0F0.0F1")
    click(builder, "0F2")
    sees(builder, "Stuck")
    sees(builder, "Undo 1 move, to before 0F2.")
    page.goto("about:blank")
    page.goto(address)
    sees(builder, "3 placed")


@pytest.mark.parametrize("costs", [None, pv.Costs(0.0012, 0.002, 0.001, unit="seconds")])
def test_on_a_phone_it_takes_taps_and_its_ruler_can_be_read(new_page, tmp_path, costs):
    page = new_page(viewport={"width": 420, "height": 800}, has_touch=True)
    builder = open_saved(page, tmp_path, pv.builder(4, 8, layout="v", costs=costs), hints=False)
    builder.get_by_role("button", name="0F0").tap()
    sees(builder, "1 placed")
    expect(builder.get_by_role("button", name="hint")).to_have_count(0)
    boxes = [label.bounding_box() for label in builder.locator(".pv-builder-ruler > *").all()]
    assert len(boxes) >= 4
    assert all(b["x"] - a["x"] - a["width"] >= 8 for a, b in pairwise(boxes))
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
