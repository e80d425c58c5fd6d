// Moves the cursor: by clock, by event, by rank, or steadily.

/** @import { State } from "./state.js" */
import { lastUpTo } from "./lists.js";
import { nameOf } from "./subjects.js";

/** @typedef {(state: State, direction: 1 | -1) => void} Step */

const SECONDS_PER_STOP = 0.7;
const LONGEST_PLAY = 30; // seconds

/**
 * Go to the next (+1) or the previous (-1) clock. Forward from the end starts over.
 * @type {Step}
 */
export function stepClock(state, direction) {
  const { stops } = state.run.axis;
  if (!state.run.rows.length) return stepEvent(state, direction);
  const current = lastUpTo(stops, state.time);
  const previous = stops[current] < state.time ? current : Math.max(current - 1, 0);
  state.seek(stops[direction > 0 ? (current + 1) % stops.length : previous]);
}

/**
 * Select the next (+1) or the previous (-1) event, of the followed micro-batch if there is one.
 * @type {Step}
 */
export function stepEvent(state, direction) {
  const { run, time, follow } = state;
  const { at } = run.axis;
  const { microbatch } = run.events;
  const order = follow === null ? run.order : run.order.filter((e) => microbatch[e] === follow);
  let position = order.indexOf(state.event ?? -1);
  if (position >= 0) position += direction;
  else if (state.finished) position = direction > 0 ? 0 : order.length - 1;
  else if (direction > 0) position = order.findIndex((event) => at[event] >= time);
  else position = order.findLastIndex((event) => at[event] < time);

  const event = order[position];
  if (event === undefined) state.seek(direction > 0 ? run.axis.makespan : 0);
  else state.set({ selection: nameOf(run, { event }), time: at[event], playing: false });
}

/**
 * Select what the rank below (+1) or above (-1) is doing at the cursor.
 * @type {Step}
 */
export function stepRank(state, direction) {
  const { run, subject } = state;
  const ranks = run.rows.length;
  if (!ranks) return;
  const current = (subject && run.span(subject)?.rank) ?? (direction > 0 ? -1 : 0);
  const time = state.finished ? 0 : state.time;
  const found = run.subjectAt((current + direction + ranks) % ranks, time);
  if (found) state.set({ selection: nameOf(run, found), time, playing: false });
}

/**
 * Play or pause. Playing from the end starts over.
 * @param {State} state
 */
export function togglePlay(state) {
  if (state.playing) return state.set({ playing: false });
  const { makespan, stops } = state.run.axis;
  const duration = 1000 * Math.min(SECONDS_PER_STOP * stops.length, LONGEST_PLAY);
  // A linked slider may round the trait, so playing keeps a time of its own.
  let time = state.time < makespan ? state.time : 0;
  /** @type {number | null} */
  let last = null;
  const playing = Symbol("this play");

  /** @param {number} now */
  function advance(now) {
    if (state.playing !== playing || state.signal.aborted) return;
    // A hidden tab gets no frames; carry on from where it was left.
    const elapsed = Math.min(now - (last ?? now - 1), 200);
    time = Math.min(time + (makespan * elapsed * state.speed) / duration, makespan);
    last = now;
    state.set({ time, playing: time < makespan && playing });
    requestAnimationFrame(advance);
  }
  state.set({ selection: "", playing });
  requestAnimationFrame(advance);
}
