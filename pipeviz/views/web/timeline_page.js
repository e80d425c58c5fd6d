// What stands around the timeline: its legend and, in a saved file, its heading and notes.

/** @import { Palette } from "./paint.js" */
/** @import { Key } from "./scene.js" */
/** @import { Lettering, Shape } from "./shapes.js" */
/** @import { State } from "./state.js" */
/** @import { Frame } from "./timeline_frame.js" */
import { box, measurer, moved, paintSvg, text } from "./paint.js";
import { CRITICAL, FOLLOWED } from "./timeline_cursor.js";

export const SWATCH = { width: 22, height: 16 };
const MARGIN = 12;

/** @type {(state: State, frame: Frame) => Key[]} */
export function legendKeys({ run, critical, follow }, frame) {
  const { pass, axis, secondStages } = run;
  const sample = box(-9, -6, 18, 12, { radius: 2 });
  const keys = [...pass.keys, ...axis.keys];
  if (secondStages.size && frame.band >= 16) keys.push(pass.secondStageKey);
  if (frame.tags) keys.push(...axis.versionKeys);
  if (frame.strip) {
    const held = pass.memoryUnit === "bytes" ? "memory held" : "micro-batches in flight";
    keys.push([[box(-9, -4, 18, 8, { fill: "memory" })], held]);
  }
  if (critical) keys.push([[{ ...sample, ...CRITICAL }], "critical path"]);
  if (follow !== null) {
    keys.push([[{ ...sample, ...FOLLOWED }], `followed micro-batch ${run.shown(follow)}`]);
  }
  return keys;
}

/**
 * Text as lines no wider than `room`. A word that is too long for a line is cut.
 * @param {string} paragraph
 * @param {number} room
 * @param {(words: string) => number} widthOf
 */
export function wrapped(paragraph, room, widthOf) {
  /** @type {string[]} */
  const lines = [];
  for (const word of paragraph.split(/\s+/).filter(Boolean)) {
    const joined = `${lines.at(-1)} ${word}`;
    if (lines.length && widthOf(joined) <= room) {
      lines[lines.length - 1] = joined;
      continue;
    }
    lines.push("");
    for (const letter of word) {
      if (widthOf(lines.at(-1) + letter) > room) lines.push("");
      lines[lines.length - 1] += letter;
    }
  }
  return lines;
}

/**
 * The timeline's shapes as an SVG that explains itself, with all its words inside any width.
 * @type {(state: State, frame: Frame, shapes: Shape[], palette: Palette) => SVGSVGElement}
 */
export function timelinePage(state, frame, shapes, palette) {
  const { pass, axis } = state.run;
  const room = frame.width - 2 * MARGIN;
  /** @type {Shape[][]} */
  const parts = [];
  let y = MARGIN;

  /** @type {(words: string, look: Lettering) => void} */
  function paragraph(words, look) {
    const pitch = 1.4 * (look.size ?? 12);
    for (const line of wrapped(words, room, measurer(look, palette))) {
      parts.push([text(MARGIN, y + pitch / 2, line, look)]);
      y += pitch;
    }
  }

  paragraph(pass.title, { size: 16, bold: true });
  paragraph(pass.subtitle, { fill: "muted" });
  parts.push(moved(shapes, 0, y + 8));
  y += frame.height + 16;
  const widthOf = measurer({}, palette);
  let x = MARGIN;
  for (const [sample, label] of legendKeys(state, frame)) {
    const width = SWATCH.width + 2 + widthOf(label);
    if (x > MARGIN && x + width > MARGIN + room) [x, y] = [MARGIN, y + 20];
    parts.push(
      moved([...sample, text(SWATCH.width / 2 + 2, 0, label)], x + SWATCH.width / 2, y + 8),
    );
    x += width + 12;
  }
  y += 22;
  paragraph(axis.assumptions, { fill: "muted" });
  paragraph([...pass.warnings, pass.failure ?? ""].join(" ").trim(), { fill: "failure" });
  const paper = box(0, 0, frame.width, Math.ceil(y + MARGIN), { fill: "background" });
  return paintSvg(paper, [paper, ...parts.flat()], palette);
}
