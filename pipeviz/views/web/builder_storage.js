// Keeps a game in the browser's storage and in the URL. Both are text that anyone may have edited.

/** @import { Game, Place } from "./builder_data.js" */

/** In a game's log: here the player started again. Undoing it brings the moves before it back. */
export const RESTART = "-";

/**
 * The moves on the board: those since the player last started again.
 * @param {string[]} log
 */
export const movesIn = (log) => log.slice(log.lastIndexOf(RESTART) + 1);

/**
 * A game as text, such as "moves=0F0.1F0&cap=3&split=1".
 * @param {Game} game
 */
export function gameAsText({ log, cap, split }) {
  return `moves=${log.join(".")}${cap ? `&cap=${cap}` : ""}${split ? "&split=1" : ""}`;
}

/**
 * Null if the text is not about a game.
 * @param {string} text
 * @returns {Game | null}
 */
export function gameIn(text) {
  const fields = new URLSearchParams(text);
  const moves = fields.get("moves");
  if (moves === null) return null;
  const whole = (/** @type {string} */ name) => Number(fields.get(name)?.match(/^\d{1,15}$/) ?? 0);
  const log = moves.split(".").filter(Boolean);
  return { log, cap: whole("cap") || null, split: whole("split") > 0, at: whole("at") };
}

/** @param {Place} place */
export function gameInUrl({ in_url }) {
  return in_url ? gameIn(location.hash.slice(1)) : null;
}

/** @param {Place} place */
export function storedGame({ key }) {
  try {
    return key ? gameIn(localStorage.getItem(`pipeviz-game-${key}`) ?? "") : null;
  } catch {
    return null; // a sandboxed frame has no storage
  }
}

/**
 * @param {Place} place
 * @param {Game} game
 */
export function keep({ key, in_url }, game) {
  const text = gameAsText(game);
  const writers = [
    () => key && localStorage.setItem(`pipeviz-game-${key}`, `${text}&at=${game.at}`),
    () => in_url && history.replaceState(null, "", `#${text}`),
  ];
  for (const write of writers) {
    try {
      write();
    } catch {
      // A browser may refuse either of them. The game goes on, and the other may still keep it.
    }
  }
}
