// Explains one subject: a task, a piece of plumbing, or a bubble.

/** @import { Child } from "./dom.js" */
/** @import { Run, Subject } from "./run.js" */
/** @import { Module } from "./scene.js" */
/** @import { State } from "./state.js" */
import { button, h, setPressed } from "./dom.js";
import { formatHeld, formatTime } from "./format.js";
import { chips, facts, head, prose, taskLink, taskList } from "./panel_parts.js";
import { explain, sentence } from "./subjects.js";

const MAX_LAYERS = 6;
const MAX_CAUSES = 3; // that are named, between a bubble and its first cause

/** @type {(state: State, subject: Subject) => Child} */
export function describe(state, subject) {
  const { run } = state;
  const { headline, reason } = explain(run, subject);
  const clear = h(
    "button.pv-link.pv-end",
    { "aria-label": "clear the selection", title: "Esc", onclick: () => state.select(null) },
    "✕",
  );
  const opening = [
    head(
      [run.moment(run.timeOf(subject)), ...places(run, subject)],
      headline,
      state.subject && clear,
    ),
    h("div", {}, prose(state, reason)),
  ];
  if (subject.gap !== undefined) return [opening, firstCause(state, subject.gap)];
  return [opening, (run.isTask(subject.event) ? aboutTask : aboutPlumbing)(state, subject.event)];
}

/** @type {(run: Run, subject: Subject) => (string | false)[]} */
function places(run, subject) {
  if (subject.gap !== undefined) {
    const { rank, start, end } = run.gapSpan(subject.gap);
    return [run.pass.rankNames[rank], `idle for ${formatTime(end - start, run.axis.unit)}`];
  }
  const stage = run.shown(run.events.stage[subject.event]);
  const microbatch = run.shown(run.events.microbatch[subject.event]);
  return [stage && `stage ${stage}`, microbatch && `micro-batch ${microbatch}`];
}

/**
 * The task at the far end of a bubble's chain of waits.
 * @type {(state: State, gap: number) => Child}
 */
function firstCause(state, gap) {
  const causes = state.run.causesOf(gap);
  const first = causes.pop();
  if (first === undefined) return null;
  const between =
    causes.length > MAX_CAUSES ? `${causes.length} tasks` : taskList(state, causes.reverse());
  const passedOn = causes.length > 0 && [" The wait is passed on through ", between, "."];
  return h("div", {}, h("b", {}, "First cause "), taskLink(state, first), ".", passedOn);
}

/** @type {(state: State, event: number) => Child} */
function aboutPlumbing(state, event) {
  const { run } = state;
  const [owner, portal] = [run.events.owner[event], run.pass.portals[event]];
  return [
    facts([
      ...run.pass.facts[run.events.facts[event]],
      portal && ["portal", portal.status],
      owner !== null && ["part of", taskLink(state, owner)],
    ]),
    chips(state, owner === null ? run.order : run.eventsOf(owner), event),
  ];
}

/** @type {(state: State, task: number) => Child} */
function aboutTask(state, task) {
  const { run } = state;
  const { layers } = run.pass.stages[run.stage(task)];
  const { start, end } = run.taskSpan(task);
  const microbatch = run.events.microbatch[task];
  /** @type {(label: string, view: string) => Child} */
  const open = (label, view) => button(label, null, () => state.set({ view }));
  const follow = button("follow", `Follow micro-batch ${run.shown(microbatch)} (F)`, () =>
    state.toggleFollow(),
  );
  setPressed(follow, state.follow === microbatch);
  return [
    neighbours(state, task),
    facts([
      layers.length > 0 && ["layers", layerNames(layers.map((row) => state.scene.modules[row]))],
      ...run.pass.facts[run.events.facts[task]],
      ["takes", formatTime(end - start, run.axis.unit)],
      [run.pass.rankNames[run.rank(task)], `holds ${heldAround(run, task)}`],
    ]),
    h(
      "div.pv-row",
      {},
      run.pass.ops && open("open its ops", "ops"),
      layers.length > 0 && open("show source", "source"),
      follow,
    ),
    run.parts.has(task) && chips(state, run.eventsOf(task), task),
  ];
}

/** @type {(state: State, task: number) => Child} */
function neighbours(state, task) {
  const { run } = state;
  const blocker = run.axis.blocker[task];
  const template = run.axis.wait[task];
  const wait =
    template === null ? [] : sentence(run, template, run.events.microbatch[task], blocker);
  const needs = run.axis.needs[task].filter((need) => need !== blocker);
  const also = needs.length > 0 && [" It also needs ", taskList(state, needs), "."];
  const after = run.unblocks(task);
  const unblocks = after.length ? taskList(state, after) : "no other task";
  return [
    h("div", {}, h("b", {}, "Waited for "), prose(state, wait), also),
    h("div", {}, h("b", {}, "Unblocks "), unblocks, "."),
  ];
}

/** @param {Module[]} layers */
function layerNames(layers) {
  /** @param {Module} layer */
  const line = ({ name, type }) => h("div", {}, name, h("span.pv-muted", {}, ` ${type}`));
  const more = layers.length > MAX_LAYERS && `… (${layers.length} in all)`;
  return [layers.slice(0, MAX_LAYERS).map(line), more];
}

/**
 * What the task's rank holds just before the task starts, and while it runs.
 * @type {(run: Run, task: number) => string}
 */
function heldAround(run, task) {
  const { rank, start } = run.taskSpan(task);
  /** @param {number} time */
  const held = (time) => formatHeld(run.heldAt(rank, time), run.pass.memoryUnit);
  const [before, during] = [held(start - 1e-10), held(start)];
  return before === during ? during : `${during} (${before} just before)`;
}
