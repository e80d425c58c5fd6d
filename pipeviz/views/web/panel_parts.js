// The pieces that the explanations are set in: headlines, links to tasks, facts and rows of events.

/** @import { Child } from "./dom.js" */
/** @import { Subject } from "./run.js" */
/** @import { State } from "./state.js" */
/** @import { Prose } from "./subjects.js" */
import { button, h, setPressed } from "./dom.js";
import { explain } from "./subjects.js";

const MAX_CHIPS = 60;
const NEAR_CHIPS = 10; // of a longer row

/**
 * Words that select a subject when clicked.
 * @type {(state: State, subject: Subject, words: string) => Child}
 */
export function link(state, subject, words) {
  return h("button.pv-link", { type: "button", onclick: () => state.select(subject) }, words);
}

/**
 * "F5 on stage 2", as a link.
 * @type {(state: State, task: number) => Child}
 */
export function taskLink(state, task) {
  const { run } = state;
  return link(state, { event: task }, `${run.label(task)} on stage ${run.shown(run.stage(task))}`);
}

/**
 * Links to several tasks: "A, B and C".
 * @type {(state: State, tasks: number[]) => Child}
 */
export function taskList(state, tasks) {
  /** @param {number} index */
  const before = (index) => index > 0 && (index < tasks.length - 1 ? ", " : " and ");
  return tasks.map((task, index) => [before(index), taskLink(state, task)]);
}

/**
 * A filled-in sentence, with a link for each task that it names.
 * @type {(state: State, pieces: Prose) => Child}
 */
export function prose(state, pieces) {
  return pieces.map((piece) => (typeof piece === "string" ? piece : taskLink(state, piece.task)));
}

/**
 * A small line that says where and when, and a headline.
 * @type {(places: (string | false)[], headline: string, corner?: Child) => Child}
 */
export function head(places, headline, corner) {
  return [
    h("div.pv-row.pv-muted", {}, places.filter(Boolean).join(" · "), corner),
    h("div.pv-headline", {}, headline),
  ];
}

/**
 * A table of names and values; false ones are left out.
 * @param {([name: string, value: Child] | false | undefined)[]} pairs
 */
export function facts(pairs) {
  const rows = pairs.map(
    (pair) => pair && [h("span.pv-muted", {}, pair[0]), h("span", {}, pair[1])],
  );
  return h("div.pv-facts", {}, rows);
}

/**
 * A row of events to click, around the current one.
 * @type {(state: State, events: number[], current?: number) => Child}
 */
export function chips(state, events, current) {
  const { run } = state;
  const count = events.length > MAX_CHIPS ? NEAR_CHIPS : MAX_CHIPS;
  const first = Math.max(events.indexOf(current ?? -1) - count / 2, 0);

  /** @param {number} event */
  function chip(event) {
    const name = run.isTask(event) ? run.label(event) : run.pass.sentences[run.events.name[event]];
    const element = button(name, explain(run, { event }).headline, () => state.select({ event }));
    setPressed(element, event === current);
    return element;
  }
  const shown = events.slice(first, first + count).map(chip);
  return h("div.pv-row.pv-chips", { role: "group", "aria-label": "events" }, shown);
}
