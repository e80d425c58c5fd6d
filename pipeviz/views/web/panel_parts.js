// The pieces that the explanations are set in: headlines, links to tasks, facts and rows of events.

import { button, h, setPressed } from "./dom.js";

const MAX_CHIPS = 60;

/** Words that select a subject when clicked. */
export function link(state, subject, words) {
  return h("button.pv-link", { type: "button", onclick: () => state.select(subject) }, words);
}

/** "F5 on stage 2", as a link. */
export function taskLink(state, task) {
  const { run } = state;
  return link(state, { event: task }, `${run.label(task)} on stage ${run.events.stage[task]}`);
}

/** Links to several tasks: "A, B and C". */
export function taskList(state, tasks) {
  const before = (index) => index > 0 && (index < tasks.length - 1 ? ", " : " and ");
  return tasks.map((task, index) => [before(index), taskLink(state, task)]);
}

/** A filled-in sentence, with a link for each task that it names. */
export function prose(state, pieces) {
  return pieces.map((piece) => (typeof piece === "string" ? piece : taskLink(state, piece.task)));
}

/** A small line that says where and when, and a headline. */
export function head(places, headline, corner) {
  return [
    h("div.pv-row.pv-muted", {}, places.filter(Boolean).join(" · "), corner),
    h("div.pv-headline", {}, headline),
  ];
}

/** A table of `[name, value]` pairs; false ones are left out. */
export function facts(pairs) {
  const row = ([name, value]) => [h("span.pv-muted", {}, name), h("span", {}, value)];
  return h("div.pv-facts", {}, pairs.filter(Boolean).map(row));
}

/** A row of events to click, around the current one. */
export function chips(state, events, current) {
  const { run } = state;
  const first = Math.max(events.indexOf(current) - MAX_CHIPS / 2, 0);

  function chip(event) {
    const name = run.isTask(event) ? run.label(event) : run.pass.sentences[run.events.name[event]];
    const element = button(name, run.explain({ event }).headline, () => state.select({ event }));
    setPressed(element, event === current);
    return element;
  }
  const shown = events.slice(first, first + MAX_CHIPS).map(chip);
  return h("div.pv-row.pv-chips", { role: "group", "aria-label": "events" }, shown);
}
