// What the builder says about the game as it stands.

/** @import { Action, Place } from "./builder_data.js" */
/** @import { Hint } from "./builder_hints.js" */
import { Draft } from "./builder_draft.js";
import { canFinish } from "./builder_hints.js";
import { formatMoment, formatTime } from "./format.js";

const WELCOME =
  "Choose a coloured action to put it at the end of its rank’s row, or a pale one to hear why it " +
  "must wait. 1F0 means stage 1, forward, micro-batch 0.";

/**
 * -1, 0 or 1. Sums of the same costs in another order may differ in their last digits.
 * @param {number} a
 * @param {number} b
 */
export const compared = (a, b) => (Math.abs(a - b) <= 1e-9 * Math.max(a, b) ? 0 : Math.sign(a - b));

/**
 * Why a move is illegal; null if it is legal.
 * @param {Draft} draft
 * @param {Action} action
 */
export function whyNot(draft, action) {
  if (draft.isReady(action)) return null;
  const { name, rank } = action;
  for (const { action: other, start } of draft.placed.values()) {
    if (other === action) {
      return `${name} is already placed, at ${formatMoment(start, draft.rules.unit)}.`;
    }
    if (other.rules_out.includes(name)) {
      return `${name} would repeat work that ${other.name} did: B = I + W.`;
    }
  }
  return (
    draft.missing(action)?.why ??
    `${name} does not fit: rank ${rank} is at the memory cap, with ${draft.inFlight[rank]} in ` +
      "flight. A micro-batch is freed only when its B or its W ends."
  );
}

/**
 * What the last move did, or how the game stands.
 * @param {Draft} draft
 * @param {Place} place
 */
export function commentary(draft, place) {
  const last = [...draft.placed.values()].at(-1);
  if (!last) return WELCOME;
  if (draft.finished) return `${verdict(draft)} ${place.closing}`;
  if (![...draft.open.values()].some((action) => draft.isReady(action))) {
    return `Stuck: every forward that could come next is over the memory cap. ${wayBack(draft)}`;
  }
  const { action, start } = last;
  const { unit } = draft.rules;
  const starts = `${action.name} starts at ${formatMoment(start, unit)}`;
  const freeAt = draft.rows[action.rank].at(-2)?.end ?? 0;
  const awaited = draft.arrivals(action).find(({ time }) => time === start);
  if (!awaited || compared(start, freeAt) === 0) return `${starts}, with no wait.`;
  const wait = formatTime(start - freeAt, unit);
  return `${starts}. Rank ${action.rank} idles ${wait}, waiting for ${awaited.name}.`;
}

/** @param {Draft} draft */
function verdict(draft) {
  const { rivals, set, unit } = draft.rules;
  const took = formatTime(draft.makespan, unit);
  const rows = draft.rows.map((row) => row.map(({ action }) => action.name).join(" "));
  const same = rivals.find((rival) => String(rival.rows) === String(rows));
  const exactly = same ? ` This is exactly ${same.name}.` : "";
  if (set) {
    const par = formatTime(set.par, unit);
    const said = [
      `Solved in ${took}, which beats par!`,
      `Solved in ${took}, which is par.`,
      `Finished in ${took}, but ${par} can be reached. Look for a gap that other work could fill.`,
    ];
    return said[compared(draft.makespan, set.par) + 1] + exactly;
  }
  const standings = ["faster than", "as fast as", "slower than"].flatMap((words, n) => {
    const those = rivals.filter((rival) => compared(draft.makespan, rival.makespan) === n - 1);
    return those.length ? `${words} ${those.map(({ name }) => name).join(", ")}` : [];
  });
  const faster = rivals.filter((rival) => compared(draft.makespan, rival.makespan) > 0);
  const whole = [...draft.placed.values()].every(({ action }) => action.kind !== "I");
  const advice =
    whole && faster.some(({ splits }) => splits)
      ? " The fastest ones split each backward into I + W."
      : "";
  return `Finished in ${took}: ${standings.join("; ")}.${exactly}${advice}`;
}

/**
 * How to get out of a dead end.
 * @param {Draft} draft
 */
function wayBack({ rules, cap, moves }) {
  let count = 1;
  while (!canFinish(new Draft(rules, cap, moves.slice(0, -count)))) count++;
  const undo = count === 1 ? "Undo 1 move" : `Undo ${count} moves`;
  return `${undo}, to before ${moves.at(-count)}${rules.set ? "" : ", or raise the cap"}.`;
}

/**
 * @param {Draft} draft an unfinished one
 * @param {Hint | null} hint
 */
export function hintInWords(draft, hint) {
  if (!hint) return `The schedule cannot be finished within this memory cap. ${wayBack(draft)}`;
  const { name, purpose } = hint.action;
  const time = formatTime(hint.makespan, draft.rules.unit);
  return `Try ${name}: ${purpose}. From here you can finish in ${time}.`;
}
