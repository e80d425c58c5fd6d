// A subject in words: the name by which Python selects it, and its explanation.

/** @import { Run, Subject } from "./run.js" */
import { formatMoment } from "./format.js";

/** @typedef {(string | { task: number })[]} Prose text, with `{ task }` where it names a task */

/**
 * A subject's name, as the `selection` trait holds it.
 * @param {Run} run
 * @param {Subject} subject
 * @returns {string}
 */
export function nameOf(run, { event, gap }) {
  if (gap !== undefined) {
    const next = run.axis.gaps.next[gap];
    if (next === null) return `idle at the end of rank ${run.axis.gaps.rank[gap]}`;
    return `idle before ${nameOf(run, { event: next })}`;
  }
  const byAction = run.isTask(event) && subjectNamed(run, run.action(event))?.event === event;
  return byAction ? run.action(event) : `event ${event}`;
}

/**
 * The subject of that name.
 * @param {Run} run
 * @param {string} name
 * @returns {Subject | null}
 */
export function subjectNamed(run, name) {
  if (!name) return null;
  const { next } = run.axis.gaps;
  const number = Number(name.split(" ").at(-1));
  let gap;
  if (name.startsWith("event ")) return number in run.events.owner ? { event: number } : null;
  if (name.startsWith("idle before ")) {
    gap = next.indexOf(subjectNamed(run, name.slice("idle before ".length))?.event ?? -1);
  } else if (name.startsWith("idle at the end of rank ")) {
    gap = run.gapRows[number]?.find((each) => next[each] === null) ?? -1;
  } else {
    const event = run.tasksOfCell(name).find((task) => run.action(task) === name);
    return event === undefined ? null : { event };
  }
  return gap < 0 ? null : { gap };
}

/**
 * A subject's headline and reason.
 * @param {Run} run
 * @param {Subject} subject
 */
export function explain(run, { event, gap }) {
  const [columns, at] = gap === undefined ? [run.axis, event] : [run.axis.gaps, gap];
  const about = gap === undefined ? event : run.axis.gaps.next[gap];
  const microbatch = about === null ? null : run.events.microbatch[about];
  return {
    headline: sentence(run, columns.headline[at], microbatch, null).join(""),
    reason: sentence(run, columns.reason[at], microbatch, columns.other[at]),
  };
}

/**
 * Fill the holes of a template from trace/explanations.
 * @param {Run} run
 * @param {number} template
 * @param {number | null} microbatch
 * @param {number | null} other
 * @returns {Prose}
 */
export function sentence(run, template, microbatch, other) {
  /** @type {Record<string, Prose[number]>} */
  const holes = { "{{": "{", "}}": "}", "{microbatch}": run.shown(microbatch) };
  if (other !== null) {
    holes["{other}"] = { task: other };
    holes["{other_microbatch}"] = run.shown(run.events.microbatch[other]);
    holes["{other_end}"] = formatMoment(run.axis.end[other], run.axis.unit);
  }
  const pieces = run.pass.sentences[template].split(/(\{\{|\}\}|\{\w+\})/);
  return pieces.map((piece, index) => (index % 2 ? holes[piece] : piece));
}
