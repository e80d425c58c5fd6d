// The card that explains: the selection if there is one, else what every rank is doing now.

/** @import { Child } from "./dom.js" */
/** @import { Subject } from "./run.js" */
/** @import { State } from "./state.js" */
import { fill, h, keepFocus } from "./dom.js";
import { formatHeld } from "./format.js";
import { chips, head, link, prose } from "./panel_parts.js";
import { describe } from "./panel_subject.js";
import { whenChanged } from "./state.js";
import { explain } from "./subjects.js";

const MAX_RANKS = 12;
const MAX_REASONS = 4; // ranks up to which every bubble's reason is spelled out
const MAX_PORTALS = 6;
const HINTS = [
  "Press play, or step with ← and →; hold Shift for single events.",
  "Click a task to see what it waited for, or an empty gap to see why that rank stood idle.",
];

/** @param {State} state */
export function panel(state) {
  const element = h("div.pv-card.pv-panel", { role: "region", "aria-label": "explanation" });
  const show = whenChanged(() => {
    const { subject, selection, finished } = state;
    keepFocus(element);
    element.setAttribute("aria-live", state.playing ? "off" : "polite");
    if (subject) return fill(element, describe(state, subject));
    const unknown =
      selection && h("div.pv-alert", {}, `This run has nothing called “${selection}”.`);
    fill(element, unknown, finished ? overview(state) : now(state));
  });
  const rewind = whenChanged(() => element.scrollTo(0, 0));

  state.subscribe(() => {
    const { run, subject, finished } = state;
    const moment = !subject && !finished && [run.moment(state.time), state.portals];
    const doing =
      moment &&
      run.rows.map((_, rank) => [run.subjectAt(rank, state.time), run.heldAt(rank, state.time)]);
    rewind(subject);
    show(run, state.selection, finished, state.follow, JSON.stringify([moment, doing]));
  });
  return element;
}

/** @type {(state: State) => Child} */
function overview(state) {
  const { axis, pass, rows } = state.run;
  /** @type {(name: string, at: number) => Child} */
  const rank = (name, at) => [
    h("span", {}, name),
    h("span.pv-bar", {}, h("span", { style: `width: ${100 * axis.utilization[at]}%` })),
    h("span.pv-muted", {}, `${Math.round(100 * axis.utilization[at])}% busy`),
    h("span.pv-muted", {}, formatHeld(axis.memory[at].peak, pass.memoryUnit)),
  ];
  const columns = ["", "", "", "at its peak"].map((title) => h("span.pv-muted", {}, title));
  const few = rows.length > 0 && rows.length <= 8;
  const hints = HINTS.slice(0, rows.length ? 2 : Number(axis.at.length > 0));
  return [
    head([], axis.overview.headline),
    h("div", {}, axis.overview.reason),
    few && h("div.pv-ranks", {}, columns, pass.rankNames.map(rank)),
    hints.map((hint) => h("div.pv-muted", {}, hint)),
    !rows.length && chips(state, state.run.order),
  ];
}

/** @type {(state: State) => Child} */
function now(state) {
  const { run, time } = state;
  if (!run.rows.length) {
    const event = run.order.findLast((each) => run.axis.at[each] <= time);
    return event === undefined ? overview(state) : describe(state, { event });
  }
  const subjects = run.rows.map((_, rank) => run.subjectAt(rank, time));
  const busy = subjects.filter((subject) => subject?.event !== undefined).length;
  const noun = run.pass.rankNames[0].split(" ")[0] + (subjects.length > 1 ? "s" : "");
  return [
    head([run.moment(time)], `${busy} of ${subjects.length} ${noun} at work`),
    subjects.slice(0, MAX_RANKS).map((subject, rank) => subject && rankNow(state, subject, rank)),
    subjects.length > MAX_RANKS && h("div.pv-muted", {}, "Click the timeline for the other ranks."),
    portalsNow(state),
  ];
}

/** @type {(state: State, subject: Subject, rank: number) => Child} */
function rankNow(state, subject, rank) {
  const { run, scene, time } = state;
  const { headline, reason } = explain(run, subject);
  const idle = subject.gap !== undefined;
  const role = !idle && scene.taskRoles[run.events.letter[subject.event]];
  const style = role && `background: var(--pv-${role}); color: var(--pv-on_${role})`;
  const held = `holds ${formatHeld(run.heldAt(rank, time), run.pass.memoryUnit)}`;
  const detail = run.rows.length <= MAX_REASONS && (idle ? prose(state, reason) : held);
  return h(
    "div.pv-now",
    {},
    h("span.pv-tag", { style }, idle ? "idle" : run.label(subject.event)),
    h("div", {}, link(state, subject, headline), detail && h("div.pv-muted", {}, detail)),
  );
}

/**
 * The portals that hold a tensor or a gradient.
 * @type {(state: State) => Child}
 */
function portalsNow(state) {
  const { run, follow } = state;
  const { portals } = run.pass;
  /** @param {number} event */
  const followed = (event) => follow === null || run.events.microbatch[event] === follow;
  const full = state.portals.filter((at) => followed(at) && portals[at].mark !== "0");
  if (!full.length) return null;
  /** @param {number} event */
  const line = (event) =>
    h("div", {}, link(state, { event }, portals[event].name), ` ${portals[event].status}`);
  const more = full.length > MAX_PORTALS && `and ${full.length - MAX_PORTALS} more`;
  return h("div.pv-muted.pv-portals", {}, full.slice(-MAX_PORTALS).map(line), more);
}
