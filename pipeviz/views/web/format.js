// Numbers as text, for the values that depend on the cursor. A test holds them to trace/wording.py.

/** @import { MemoryUnit, TimeUnit } from "./scene.js" */

const DIGIT = 7; // the width of one, in pixels

/**
 * Round as Python does: a number that lies exactly halfway goes to the even digit.
 * @param {number} number
 * @param {number} decimals
 */
function rounded(number, decimals) {
  const [, head, last] = /^(.*(\d))\.?50{30}$/.exec(number.toFixed(decimals + 31)) ?? [];
  return +last % 2 === 0 ? +head : +number.toFixed(decimals);
}

/** @param {number} number */
const clocks = (number) => rounded(number, 2).toLocaleString("en-US");

/** @param {number} number */
function threeDigits(number) {
  const decimals = number && 2 - Math.floor(Math.log10(number));
  return String(rounded(number, Math.min(Math.max(decimals, 0), 20)));
}

/**
 * What to multiply seconds by to show a span of this length, and the unit that they then have.
 * @param {number} span
 * @returns {[number, string]}
 */
export function secondsScale(span) {
  if (span >= 1) return [1, "s"];
  return span >= 1e-3 || span === 0 ? [1e3, "ms"] : [1e6, "µs"];
}

/**
 * A length of time: "2 clocks", "1.25 ms".
 * @param {number} time
 * @param {TimeUnit} unit
 */
export function formatTime(time, unit) {
  if (unit === "clocks") return `${clocks(time)} ${time === 1 ? "clock" : "clocks"}`;
  const [factor, name] = secondsScale(time);
  return `${threeDigits(time * factor)} ${name}`;
}

/**
 * A point in time: "clock 11", "1.25 ms"; in a run without tasks, "step 3".
 * @param {number} time
 * @param {TimeUnit} unit
 */
export function formatMoment(time, unit) {
  if (unit === "seconds") return formatTime(time, unit);
  return `${unit === "clocks" ? "clock" : "step"} ${clocks(time)}`;
}

/**
 * An amount of memory: "1.5 MiB", "3 in flight".
 * @param {number} amount
 * @param {MemoryUnit} unit
 */
export function formatHeld(amount, unit) {
  if (unit !== "bytes") return `${amount} in flight`;
  const names = ["B", "KiB", "MiB", "GiB", "TiB"];
  let power = 0;
  while (amount >= 1024 ** (power + 1) && power < names.length - 1) power++;
  return `${threeDigits(amount / 1024 ** power)} ${names[power]}`;
}

/**
 * Round numbers with their labels, as many as fit `gap` pixels apart on an axis of this `length`.
 * @param {[low: number, high: number]} span
 * @param {number} length
 * @param {number} gap
 * @param {boolean} whole whether steps below 1 are needless
 * @returns {[value: number, label: string][]}
 */
export function ticks([low, high], length, gap, whole) {
  if (length <= 0) return []; // the axis is hidden
  const perUnit = length / (high - low);
  const finest = Math.floor(Math.log10(gap / perUnit));
  for (let power = whole ? Math.max(finest, 0) : finest; ; power++) {
    const digits = Math.max(0, -power);
    const needed = DIGIT * high.toFixed(digits).length + gap;
    const steps = [1, 2, 5].map((each) => each * 10 ** power);
    const step = steps.find((each) => each * perUnit >= needed);
    if (!step) continue;
    const [first, last] = [Math.ceil(low / step), Math.floor(high / step + 1e-9)];
    const values = Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
    return values.map((value) => [value, value.toFixed(digits)]);
  }
}
