"""The playground: move a slider, and see what the schedule does.

Every setting describes one model, cut into as many equal parts as there are ranks. A schedule with
two stages per rank cuts each part in two, so switching schedules never changes the work.
Memory has one unit too: what one micro-batch leaves in one such part.
"""

from collections.abc import Callable
from html import escape
from typing import Any, NamedTuple

import anywidget
import ipywidgets as widgets

from pipeviz.schedules.checks import positive
from pipeviz.schedules.named import (
    RECIPES,
    default_stages_per_rank,
    known_name,
    nearest_microbatches,
    objection_to_ranks,
    schedule_title,
)
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.comparison import compare_traces
from pipeviz.trace.costs import Costs
from pipeviz.trace.simulation import simulate
from pipeviz.trace.trace import Trace
from pipeviz.views.bundle import stylesheet, widget_module
from pipeviz.views.comparison import comparison_drawing
from pipeviz.views.drawing.page import WIDTH
from pipeviz.views.drawing.shapes import Drawing
from pipeviz.views.drawing.svg import to_svg
from pipeviz.views.drawing.theme import CSS_VARIABLES
from pipeviz.views.static_fallback import LiveView
from pipeviz.views.timeline import timeline_drawing

_SCHEDULES = [(recipe.title, name) for name, recipe in RECIPES.items()]
_MODES = [("never", "never"), ("all but the last", "except_last"), ("always", "always")]
_PINNED = "pinned"

# Runs a schedule in a checkpoint mode on real tensors; gives the trace, and a sentence about it.
Runner = Callable[[Schedule, str], tuple[Trace, str]]


class _Setting(NamedTuple):
    """The values of the controls, by their names."""

    schedule: str
    ranks: int
    microbatches: int
    checkpoint: str
    forward: float
    backward_input: float
    backward_weight: float
    transfer: float
    slow_stage: int | None
    slowdown: float

    def fitted(self, names: list[str]) -> tuple["_Setting", list[str]]:
        """The nearest setting that these schedules allow, and why: a slider should keep drawing."""
        for name in names:
            if objection := objection_to_ranks(name, self.ranks):
                setting, remarks = self._replace(ranks=self.ranks + 1).fitted(names)
                remark = f"Showing {setting.ranks} ranks: {schedule_title(name)} {objection}."
                return setting, [remark, *remarks]
        sizes = nearest_microbatches(names, self.ranks, self.microbatches)
        size = min(sizes, key=lambda size: abs(size - self.microbatches))
        return self._replace(microbatches=size), [
            f"Showing {size} micro-batches: {schedule_title(name)} {objection}."
            for name in names
            if (objection := RECIPES[name].objection(self.ranks, self.microbatches))
        ]

    def named(self) -> Schedule:
        """The schedule at this size."""
        return Schedule.named(self.schedule, self.ranks, self.microbatches)

    def simulated(self) -> Trace:
        """A run with these costs, shared out over the schedule's stages."""
        held = default_stages_per_rank(self.schedule)
        parts = [stage // held for stage in range(self.ranks * held)]
        shares = [(self.slowdown if part == self.slow_stage else 1) / held for part in parts]
        whole = (self.forward, self.backward_input, self.backward_weight)
        forward, inputs, weights = ([cost * share for share in shares] for cost in whole)
        costs = Costs(forward, inputs, weights, self.transfer)
        return simulate(self.named(), costs, self.checkpoint)

    def remarks(self) -> list[str]:
        """What to say where the schedule's stages are not those of the controls."""
        if default_stages_per_rank(self.schedule) == 1:
            return []
        title, slow = schedule_title(self.schedule), self.slow_stage
        halves = "" if slow is None else f"; the slow ones are {2 * slow} and {2 * slow + 1}"
        return [f"{title} cuts each stage in two, at half the cost and memory{halves}."]


class _KernelWatch(anywidget.AnyWidget):
    """Says so when the kernel does not answer. The controls alone would go on looking live."""

    _esm = widget_module("kernel_watch")

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(lambda *_: self.send({}))


class Playground(widgets.VBox):
    """Controls above a simulated timeline.

    `controls` holds the ipywidgets controls by name, `trace` the simulation now shown, and
    `measured` the trace of the last real run, if there was one.
    """

    def __init__(
        self, schedule: str, ranks: int, microbatches: int, checkpoint: str, run: Runner | None
    ) -> None:
        self.controls = _controls(schedule, ranks, microbatches, checkpoint)
        self.measured: Trace | None = None
        self._run = run
        self._views: list[LiveView] = []
        self._pinned: _Setting | None = None
        self._picture, self._result = widgets.HTML(), widgets.HTML()
        self._pin = widgets.Button(description="pin this setting", tooltip="Keep it in view")
        self._pin.on_click(self._on_pin)
        self._start = widgets.Button(
            description="run for real", tooltip="One step, which leaves your model as it was"
        )
        self._start.on_click(self._on_run)
        for button in self._pin, self._start:
            button.add_class("pv-button")

        def column(heading: str, names: str, *more: widgets.Widget) -> widgets.VBox:
            controls = [self.controls[name] for name in names.split()]
            return widgets.VBox([widgets.HTML(f"<b>{heading}</b>"), *controls, *more])

        buttons = widgets.HBox([self._pin, self._start] if run else [self._pin])
        panel = widgets.Box(
            [
                column("Pipeline", "schedule ranks microbatches checkpoint"),
                column("Costs, in clocks", "forward backward_input backward_weight transfer"),
                column("What if", "slow_stage slowdown beside", buttons),
            ]
        )
        panel.add_class("pv-card").add_class("pv-playground-controls")
        style = widgets.HTML(f"<style>{stylesheet('playground')}</style>")
        style.layout.display = "none"
        super().__init__([style, _KernelWatch(), panel, self._result, self._picture])
        for name in ("pv", "pv-playground", "mathjax_ignore", "tex2jax_ignore"):
            self.add_class(name)

        self.controls["ranks"].observe(self._offer_stages, "value")
        self._offer_stages()
        for control in self.controls.values():
            control.observe(self._redraw, "value")
        self._redraw()

    def _offer_stages(self, change: Any = None) -> None:
        stages = [(f"stage {stage}", stage) for stage in range(self.controls["ranks"].value)]
        _offer(self.controls["slow_stage"], [("none", None), *stages])

    def _on_pin(self, button: widgets.Button) -> None:
        self._pinned = self._shown
        beside = self.controls["beside"]
        _offer(beside, [("nothing", None), ("the pinned setting", _PINNED), *_SCHEDULES])
        beside.value = _PINNED
        self._redraw()

    def _redraw(self, change: Any = None) -> None:
        asked = _Setting(*(self.controls[name].value for name in _Setting._fields))
        beside = self.controls["beside"].value
        names = [asked.schedule, beside] if beside in RECIPES else [asked.schedule]
        setting, remarks = asked.fitted(names)
        self._shown = setting
        self.controls["slowdown"].disabled = setting.slow_stage is None
        self.trace = setting.simulated()
        other = self._pinned if beside == _PINNED else beside and setting._replace(schedule=beside)
        if other:
            labels = [schedule_title(each.schedule) for each in (setting, other)]
            if beside == _PINNED:
                labels[1] += ", pinned"
            second = other.simulated()
            both = compare_traces([self.trace, second], None, labels, fixed=second)
            self._drawing = comparison_drawing(both, WIDTH)
        else:
            share = 1 / default_stages_per_rank(setting.schedule)
            self._drawing = timeline_drawing(self.trace, width=WIDTH, stage_share=share)
        remarks += setting.remarks() + (other.remarks() if other else [])
        self._picture.value = _figure(self._drawing, " ".join(dict.fromkeys(remarks)))
        # A real run shown for another setting would mislead.
        self._result.value = ""
        for view in self._views:
            view.update(self._drawing)

    def _on_run(self, button: widgets.Button) -> None:
        assert self._run
        setting = self._shown
        schedule = setting.named()
        button.disabled, button.description = True, "running…"
        try:
            self.measured, remark = self._run(schedule, setting.checkpoint)
            predicted = simulate(schedule, Costs.from_trace(self.measured), setting.checkpoint)
            labels = ["Your model", "its simulation"]
            both = compare_traces([self.measured, predicted], "measured", labels)
            self._result.value = _figure(comparison_drawing(both, WIDTH), remark)
        except Exception as error:
            # The user's layers may raise anything, and a button's traceback would go unseen.
            lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
            self._result.value = (
                f'<div class="pv-alert" role="alert">{escape(" ".join(lines))}</div>'
            )
        finally:
            button.disabled, button.description = False, "run for real"

    def _ipython_display_(self) -> None:
        self._views.append(LiveView(self, self._drawing).show())


def _controls(schedule: str, ranks: int, microbatches: int, checkpoint: str) -> dict[str, Any]:
    def menu(label: str, options: list[tuple[str, Any]], value: Any = None) -> widgets.Dropdown:
        index = [option for _, option in options].index(value)
        return widgets.Dropdown(description=label, options=options, index=index)

    def size(label: str, value: int, most: int) -> widgets.IntSlider:
        return widgets.IntSlider(value, min=1, max=max(most, value), description=label)

    def cost(label: str, value: float, least: float = 0.25) -> widgets.FloatSlider:
        return widgets.FloatSlider(value, min=least, max=4, step=0.25, description=label)

    return {
        "schedule": menu("schedule", _SCHEDULES, known_name(schedule)),
        "ranks": size("ranks", positive("ranks", ranks), 8),
        "microbatches": size("micro-batches", positive("microbatches", microbatches), 32),
        "checkpoint": menu("checkpoint", _MODES, checkpoint),
        "forward": cost("forward F", 1),
        "backward_input": cost("input grad I", 1),
        "backward_weight": cost("weight grad W", 1),
        "transfer": cost("transfer", 0, least=0),
        "slow_stage": menu("slow stage", [("none", None)]),
        "slowdown": cost("times slower", 2, least=1),
        "beside": menu("beside it", [("nothing", None), *_SCHEDULES]),
    }


def _offer(menu: widgets.Dropdown, options: list[tuple[str, Any]]) -> None:
    """Change a menu's options, keeping its choice if that is still among them."""
    chosen, values = menu.value, [value for _, value in options]
    menu.options = options
    menu.index = values.index(chosen) if chosen in values else 0


def _figure(drawing: Drawing, remark: str) -> str:
    caption = f'<div class="pv-muted" role="status">{escape(remark)}</div>' if remark else ""
    picture = to_svg(drawing, CSS_VARIABLES)
    return f'<div class="pv-card pv-playground-figure">{picture}{caption}</div>'
