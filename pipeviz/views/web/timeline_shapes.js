// The part of the timeline that stays put while the cursor moves: ruler, tasks and memory.

import { formatHeld, secondsScale } from "./format.js";
import { box, moved, path, text } from "./paint.js";
import { lastUpTo } from "./run.js";

const [LEFT, RIGHT, RULER] = [62, 14, 24];
const [TALLEST_ROW, ROWS_HEIGHT] = [56, 384];
const MAX_BOXES = 5000; // beyond this many in view, tasks blend into shares of their row
const BIN = 2; // pixels, for blended tasks and for memory
const MARK = 12; // the room that a mark takes
const DIMMED = 0.25;

/** Where ranks and times lie on a timeline of some width. */
export class Frame {
  constructor(run, [from, to], width) {
    const ranks = run.rows.length;
    Object.assign(this, { from, to, width, left: LEFT, right: width - RIGHT, top: RULER });
    this.pitch = Math.max(Math.min(TALLEST_ROW, Math.floor(ROWS_HEIGHT / ranks)), 2);
    this.strip = this.pitch >= 22 ? Math.round(this.pitch * 0.3) : 0;
    const gap = this.strip ? Math.round(this.pitch * 0.14) : Number(this.pitch > 3);
    this.band = this.pitch - this.strip - gap;
    this.height = RULER + ranks * this.pitch + 4;
    this.scale = (this.right - LEFT) / (to - from);
  }

  /** The position of a time, kept inside the frame. */
  x(time) {
    return Math.min(Math.max(LEFT + (time - this.from) * this.scale, LEFT), this.right);
  }

  /** The top of a rank's tasks. */
  y(rank) {
    return RULER + (rank + 1) * this.pitch - this.band;
  }

  time(x) {
    return this.from + (x - LEFT) / this.scale;
  }

  rank(y) {
    return Math.floor((y - RULER) / this.pitch);
  }

  /** The box of a span of time on a rank, or null if it is out of view. */
  cell({ rank, start, end }, look) {
    if (end < this.from || start > this.to) return null;
    const [x, width] = [this.x(start), this.x(end) - this.x(start)];
    const inset = width > 6 ? 0.75 : width > 2.5 ? 0.25 : 0;
    const radius = width > 8 && this.band > 12 ? 4 : 0;
    return box(x + inset, this.y(rank), Math.max(width - 2 * inset, 0.75), this.band, {
      radius,
      ...look,
    });
  }
}

/** Which tasks stand out, or null if none is picked. */
export function emphasis({ run, follow, critical }) {
  if (follow === null && !critical) return null;
  const onPath = new Set(critical ? run.axis.critical : []);
  return (task) => onPath.has(task) || run.events.microbatch[task] === follow;
}

/** Where a rank holds several stages, the tasks of every second one are underlined. */
export const underline = ({ x, y, width, height }, look) =>
  box(x + width / 6, y + height - 4, (width * 2) / 3, 2, look);

/** One task's box, with its label and its marks where they fit. */
export function taskShapes({ run, scene }, frame, task, opacity = 1) {
  const role = scene.taskRoles[run.events.letter[task]];
  const cell = frame.cell(run.span({ event: task }), { fill: role, opacity });
  if (!cell || cell.height < 11) return cell ? [cell] : [];
  // A white label would vanish on a dimmed box.
  const ink = opacity < 1 ? { fill: "muted", opacity: 0.7 } : { fill: `on_${role}` };
  const underlined = cell.height >= 16 && run.secondStages.has(run.events.stage[task]);
  const marks = markShapes(run.pass, task, cell).map((shape) => ({ ...shape, opacity }));
  return [
    cell,
    ...label(run, task, cell, ink),
    ...(underlined ? [underline(cell, ink)] : []),
    ...marks,
  ];
}

/** The fullest label that fits: "2F5", "F5", "F", or none. */
function label(run, task, { x, y, width, height }, ink) {
  const whole = run.secondStages.size ? [run.action(task)] : [];
  const sizes = [Math.min(12, height - 3), Math.min(9, height - 3)];
  for (const words of [...whole, run.label(task), run.events.letter[task]]) {
    const size = sizes.find((each) => words.length * each * 0.62 + 2 <= width);
    const look = { size, anchor: "middle", bold: true, ...ink };
    if (size) return [text(x + width / 2, y + height / 2, words, look)];
  }
  return [];
}

/** Along the top edge: what comes in by a portal at the left, and all else from the right. */
function markShapes(pass, task, { x, y, width, height }) {
  const roomy = width >= 22 && height >= 20;
  let right = x + width + MARK / 2;
  return (pass.marks[task] ?? []).flatMap((name) => {
    if (!roomy && name !== "failure") return [];
    const middle = name === "portal_orange" ? x + MARK / 2 : (right -= MARK);
    return moved(pass.markShapes[name], middle, y + 3);
  });
}

/** Everything that does not depend on the cursor or the selection. */
export function backdrop(state, frame) {
  const { run } = state;
  const { start, end } = run.axis;
  const rows = run.rows.map((row) => {
    const position = (time) => lastUpTo(row, time, (task) => start[task]);
    // One more on the left, which a shorter task may lie inside.
    const near = row.slice(Math.max(position(frame.from) - 1, 0), position(frame.to) + 1);
    return near.filter((task) => end[task] >= frame.from);
  });
  const standsOut = emphasis(state);
  const crowded = rows.reduce((count, row) => count + row.length, 0) > MAX_BOXES;
  const tasks = rows.flatMap((row, rank) => {
    const single = crowded ? row.filter((task) => standsOut?.(task)) : row;
    const opacity = (task) => (!standsOut || standsOut(task) ? 1 : DIMMED);
    return [
      ...(crowded ? blended(state, frame, row, rank, standsOut ? DIMMED : 1) : []),
      ...single.flatMap((task) => taskShapes(state, frame, task, opacity(task))),
    ];
  });
  return [...ruler(run, frame), ...rankLabels(run, frame), ...memory(run, frame), ...tasks];
}

function ruler({ axis }, frame) {
  const [factor, unit] = axis.unit === "seconds" ? secondsScale(frame.to) : [1, "clock"];
  const labelWidth = 7 * String(Math.round(frame.to * factor)).length + (axis.clocked ? 16 : 40);
  const least = (labelWidth / frame.scale) * factor;
  const power = 10 ** Math.floor(Math.log10(least));
  const round = power * [1, 2, 5, 10].find((times) => times * power >= least);
  const step = axis.clocked ? Math.max(round, 1) : round;
  const [first, last] = [frame.from, frame.to].map((time) => (time * factor) / step);
  const look = { size: 11, fill: "muted" };
  const shapes = [text(LEFT - 14, 9, unit, { ...look, anchor: "end" })];
  for (let tick = Math.ceil(first); tick <= last + 1e-9; tick++) {
    const x = frame.x((tick * step) / factor);
    shapes.push(
      box(x - 0.5, RULER - 5, 1, frame.height - RULER + 5, { fill: "grid" }),
      text(x, 9, String(+(tick * step).toPrecision(10)), { ...look, anchor: "middle" }),
    );
  }
  return shapes;
}

function rankLabels(run, frame) {
  const every = 2 ** Math.max(Math.ceil(Math.log2(14 / frame.pitch)), 0);
  const look = { anchor: "end", bold: true, size: run.rows.length > 10 ? 11 : 12 };
  return run.pass.rankNames.flatMap((name, rank) =>
    rank % every ? [] : text(LEFT - 8, frame.y(rank) + frame.band / 2, name, look),
  );
}

/** Areas stacked up from `floor`; `heights[k][i]` lasts from `xs[i]` to `xs[i + 1]`. */
function stacked(xs, heights, roles, floor, opacity) {
  const tops = xs.slice(1).map(() => floor);
  const areas = heights.flatMap((layer, k) => {
    if (!layer.some(Boolean)) return [];
    const points = [[xs[0], floor]];
    layer.forEach((height, i) => {
      tops[i] -= height;
      if (i && Math.abs(tops[i] - points.at(-1)[1]) < 0.01) points.at(-1)[0] = xs[i + 1];
      else points.push([xs[i], tops[i]], [xs[i + 1], tops[i]]);
    });
    return [path([...points, [xs.at(-1), floor]], { fill: roles[k], opacity })];
  });
  return areas.reverse();
}

/** Tasks too thin to tell apart: each kind gets its share of the row's height. */
function blended({ run, scene }, frame, row, rank, opacity) {
  const { start, end } = run.axis;
  const letters = Object.keys(scene.taskRoles);
  const width = Math.max(BIN, (6 * (frame.right - LEFT)) / (row.length || 1));
  const bins = Math.ceil((frame.right - LEFT) / width);
  const heights = letters.map(() => new Float32Array(bins));
  for (const task of row) {
    const layer = heights[letters.indexOf(run.events.letter[task])];
    const [from, to] = [(frame.x(start[task]) - LEFT) / width, (frame.x(end[task]) - LEFT) / width];
    for (let bin = Math.floor(from); bin < to; bin++) {
      layer[bin] += (Math.min(to, bin + 1) - Math.max(from, bin)) * frame.band;
    }
  }
  const xs = Array.from({ length: bins + 1 }, (_, bin) =>
    Math.min(LEFT + bin * width, frame.right),
  );
  return stacked(xs, heights, Object.values(scene.taskRoles), frame.y(rank) + frame.band, opacity);
}

/** A strip above each rank's tasks, with its peak beside it. All share one scale. */
function memory({ axis, pass }, frame) {
  const highest = Math.max(...axis.memory.map(({ peak }) => peak));
  if (!frame.strip || !highest) return [];
  return axis.memory.flatMap(({ times, totals, peak }, rank) => {
    const [xs, heights] = [[], []];
    for (let step = lastUpTo(times, frame.from); times[step] < frame.to; step++) {
      const [x, until] = [frame.x(times[step]), frame.x(times[step + 1] ?? frame.to)];
      const height = (totals[step] / highest) * (frame.strip - 2);
      // Of the steps inside one bin, the highest shows.
      if (until - xs.at(-1) < BIN) heights.push(Math.max(heights.pop(), height));
      else {
        xs.push(x);
        heights.push(height);
      }
    }
    const floor = frame.y(rank) - 2;
    const label = pass.memoryUnit === "bytes" ? formatHeld(peak, "bytes") : `peak ${peak}`;
    const look = { size: 10, anchor: "end", fill: "muted" };
    return [
      ...stacked([...xs, frame.right], [heights], ["memory"], floor),
      ...(frame.strip >= 12 ? [text(LEFT - 8, floor - 4, label, look)] : []),
    ];
  });
}
