// The part of the timeline that stays put while the cursor moves: ruler, tasks and memory.

/** @import { Run } from "./run.js" */
/** @import { Box, Lettering, Point, Shape } from "./shapes.js" */
/** @import { State } from "./state.js" */
/** @import { Frame } from "./timeline_frame.js" */
import { FADED, MARK, UPDATE_BAR } from "./constants.js";
import { formatHeld, secondsScale, ticks } from "./format.js";
import { box, moved, path, text } from "./paint.js";
import { lastUpTo } from "./lists.js";
import { pairOutlines, secondCopyTint, sendArrows, versionTags } from "./timeline_overlays.js";

const MAX_BOXES = 5000; // beyond this many in view, tasks blend into shares of their row
const BIN = 2; // pixels, for blended tasks and for memory

/**
 * Which tasks stand out, or null if none is picked.
 * @type {(state: State) => ((task: number) => boolean) | null}
 */
export function emphasis({ run, follow, critical }) {
  if (follow === null && !critical) return null;
  const onPath = new Set(critical ? run.axis.critical : []);
  return (task) => onPath.has(task) || (follow !== null && run.events.microbatch[task] === follow);
}

/**
 * One task's box, with its label and its marks where they fit.
 * @type {(state: State, frame: Frame, task: number, opacity?: number) => Shape[]}
 */
export function taskShapes({ run, scene }, frame, task, opacity = 1) {
  const role = scene.taskRoles[run.events.letter[task]];
  const span = run.taskSpan(task);
  const [cell] = frame.cell(span, { fill: role, opacity });
  if (!cell) return [];
  if (isBar(run, frame, task)) {
    const [x, over] = [frame.x((span.start + span.end) / 2), Math.min(2, cell.height / 12)];
    const look = { fill: role, opacity, radius: 1 };
    return [box(x - UPDATE_BAR / 2, cell.y - over, UPDATE_BAR, cell.height + 2 * over, look)];
  }
  const tinted = run.onSecondCopy.has(task) && cell.width >= 4;
  const body = tinted ? [cell, secondCopyTint(cell)] : [cell];
  if (cell.height < 11) return body;
  // A white label would vanish on a faded box.
  const ink =
    opacity < 1 ? { fill: "muted", opacity: 0.7 } : { fill: tinted ? "ink" : `on_${role}` };
  // Where a rank holds several stages, the tasks of every second one are underlined.
  const underlined = cell.height >= 16 && run.secondStages.has(run.stage(task));
  const { x, y, width, height } = cell;
  return [
    ...body,
    ...label(run, task, cell, ink),
    ...(underlined ? [box(x + width / 6, y + height - 4, (width * 2) / 3, 2, ink)] : []),
    ...marks(run, task, cell).map((shape) => ({ ...shape, opacity })),
  ];
}

/**
 * An update that is too short for a box is a bar, which sticks out of its row.
 * @type {(run: Run, frame: Frame, task: number) => boolean}
 */
export const isBar = (run, frame, task) =>
  run.updates.has(task) && (run.axis.end[task] - run.axis.start[task]) * frame.scale <= UPDATE_BAR;

/**
 * The fullest label that fits: "2F5", "F5", "5", or none. The colour repeats the letter.
 * @type {(run: Run, task: number, cell: Box, ink: Lettering) => Shape[]}
 */
function label(run, task, { x, y, width, height }, ink) {
  const sharesRanks = run.secondStages.size > 0 || run.onSecondCopy.size > 0;
  const whole = sharesRanks ? [run.shown(run.stage(task)) + run.label(task)] : [];
  const forms = run.updates.has(task)
    ? [run.label(task)]
    : [...whole, run.label(task), run.shown(run.events.microbatch[task])];
  const sizes = [Math.min(12, height - 3), Math.min(9, height - 3)];
  for (const words of forms) {
    const size = sizes.find((each) => words.length * each * 0.6 + 1 <= width);
    if (!size) continue;
    return [
      text(x + width / 2, y + height / 2, words, { size, anchor: "middle", bold: true, ...ink }),
    ];
  }
  return [];
}

/**
 * Along the top edge, each at that end of the task where it happens.
 * @type {(run: Run, task: number, cell: Box) => Shape[]}
 */
function marks({ pass }, task, { x, y, width, height }) {
  const { start = [], end = [] } = pass.marks[task] ?? {};
  /** @param {string} name */
  const fits = (name) => (width >= 22 && height >= 20) || ["failure", "early"].includes(name);
  /** @type {(names: string[], edge: number, direction: number) => Shape[]} */
  const row = (names, edge, direction) =>
    names
      .filter(fits)
      .flatMap((name, at) =>
        moved(pass.markShapes[name], edge + direction * MARK * (at + 0.5), y + 3),
      );
  return [...row(start, x, 1), ...row(end, x + width, -1)];
}

/**
 * Everything that does not depend on the cursor or the selection.
 * @type {(state: State, frame: Frame) => Shape[]}
 */
export function backdrop(state, frame) {
  const { run } = state;
  const { start, end } = run.axis;
  const rows = run.rows.map((row) => {
    const [first, last] = [frame.from, frame.to].map((time) =>
      lastUpTo(row, time, (task) => start[task]),
    );
    // One more on the left, which a shorter task may lie inside.
    return row.slice(Math.max(first - 1, 0), last + 1).filter((task) => end[task] >= frame.from);
  });
  const standsOut = emphasis(state);
  const crowded = rows.reduce((count, row) => count + row.length, 0) > MAX_BOXES;
  const tasks = rows.flatMap((row, rank) => {
    const updates = row.filter((task) => run.updates.has(task));
    const clear = updates.length * 3 * UPDATE_BAR < frame.width ? updates : [];
    const single = crowded ? [...row.filter((task) => standsOut?.(task)), ...clear] : row;
    const barsLast = [...single].sort((a, b) => +run.updates.has(a) - +run.updates.has(b));
    return [
      ...(crowded ? blended(state, frame, row, rank, standsOut ? FADED : 1) : []),
      ...barsLast.flatMap((task) =>
        taskShapes(state, frame, task, !standsOut || standsOut(task) ? 1 : FADED),
      ),
    ];
  });
  /** @param {Shape[]} shapes */
  const aside = (shapes) =>
    standsOut ? shapes.map((each) => ({ ...each, opacity: FADED })) : shapes;
  return [
    ...[ruler, rankLabels, memory].flatMap((layer) => layer(run, frame)),
    ...aside(sendArrows(run, frame)),
    ...tasks,
    ...aside([...pairOutlines(run, frame), ...versionTags(run, frame)]),
  ];
}

/** @type {(run: Run, frame: Frame) => Shape[]} */
function ruler({ axis }, frame) {
  const [factor, unit] = axis.unit === "seconds" ? secondsScale(frame.to) : [1, "clock"];
  const [length, gap] = [frame.right - frame.left, axis.clocked ? 16 : 36];
  const numbers = ticks([frame.from * factor, frame.to * factor], length, gap, axis.clocked);
  const look = { size: 11, fill: "muted" };
  const lines = numbers.flatMap(([value, words]) => {
    const x = frame.x(value / factor);
    return [
      box(x - 0.5, frame.top - 5, 1, frame.height - frame.top + 5, { fill: "grid" }),
      text(x, 9, words, { ...look, anchor: "middle" }),
    ];
  });
  return [text(frame.left - 14, 9, unit, { ...look, anchor: "end" }), ...lines];
}

/** @type {(run: Run, frame: Frame) => Shape[]} */
function rankLabels(run, frame) {
  const every = 2 ** Math.max(Math.ceil(Math.log2(14 / frame.pitch)), 0);
  /** @type {Lettering} */
  const look = { anchor: "end", bold: true, size: run.rows.length > 10 ? 11 : 12 };
  return run.pass.rankNames.flatMap((name, rank) =>
    rank % every ? [] : text(frame.left - 8, frame.y(rank) + frame.band / 2, name, look),
  );
}

/**
 * Areas stacked up from `floor`.
 * @param {number[]} xs
 * @param {(number[] | Float32Array)[]} heights `heights[k][i]` lasts from `xs[i]` to `xs[i + 1]`
 * @param {string[]} roles
 * @param {number} floor
 */
function stacked(xs, heights, roles, floor, opacity = 1) {
  const tops = xs.slice(1).map(() => floor);
  const areas = heights.flatMap((layer, k) => {
    if (!layer.some(Boolean)) return [];
    /** @type {Point[]} */
    const points = [[xs[0], floor]];
    for (const [i, height] of layer.entries()) {
      const last = points[points.length - 1];
      tops[i] -= height;
      if (i && Math.abs(tops[i] - last[1]) < 0.01) last[0] = xs[i + 1];
      else points.push([xs[i], tops[i]], [xs[i + 1], tops[i]]);
    }
    return [path([...points, [xs[xs.length - 1], floor]], { fill: roles[k], opacity })];
  });
  return areas.reverse();
}

/**
 * Tasks too thin to tell apart: each kind gets its share of the row's height.
 * @type {(state: State, frame: Frame, row: number[], rank: number, opacity: number) => Shape[]}
 */
function blended({ run, scene }, frame, row, rank, opacity) {
  const { start, end } = run.axis;
  const { left, right } = frame;
  const letters = Object.keys(scene.taskRoles);
  const width = Math.max(BIN, (6 * (right - left)) / (row.length || 1));
  const bins = Math.ceil((right - left) / width);
  const heights = letters.map(() => new Float32Array(bins));
  for (const task of row) {
    const layer = heights[letters.indexOf(run.events.letter[task])];
    const [from, to] = [(frame.x(start[task]) - left) / width, (frame.x(end[task]) - left) / width];
    for (let bin = Math.floor(from); bin < to; bin++) {
      layer[bin] += (Math.min(to, bin + 1) - Math.max(from, bin)) * frame.band;
    }
  }
  const xs = Array.from({ length: bins + 1 }, (_, bin) => Math.min(left + bin * width, right));
  return stacked(xs, heights, Object.values(scene.taskRoles), frame.y(rank) + frame.band, opacity);
}

/**
 * A strip above each rank's tasks, with its peak beside it. All share one scale.
 * @type {(run: Run, frame: Frame) => Shape[]}
 */
function memory({ axis, pass }, frame) {
  const highest = Math.max(...axis.memory.map(({ peak }) => peak));
  if (!frame.strip || !highest) return [];
  return axis.memory.flatMap(({ times, totals, peak }, rank) => {
    /** @type {number[][]} */
    const [xs, heights] = [[], []];
    for (let step = lastUpTo(times, frame.from); times[step] < frame.to; step++) {
      const [x, until] = [frame.x(times[step]), frame.x(times[step + 1] ?? frame.to)];
      const [height, last] = [(totals[step] / highest) * (frame.strip - 2), xs.length - 1];
      // Of the steps inside one bin, the highest shows.
      if (until - xs[last] < BIN) heights[last] = Math.max(heights[last], height);
      else {
        xs.push(x);
        heights.push(height);
      }
    }
    const floor = frame.y(rank) - 2;
    const label = pass.memoryUnit === "bytes" ? formatHeld(peak, "bytes") : `peak ${peak}`;
    const figure = text(frame.left - 8, floor - 4, label, {
      size: 10,
      anchor: "end",
      fill: "muted",
    });
    return [
      ...stacked([...xs, frame.right], [heights], ["memory"], floor),
      ...(frame.strip >= 12 ? [figure] : []),
    ];
  });
}
