// The timeline: one canvas that is drawn once, under another that follows the cursor.

import { fill, h, onResize, onThemeChange } from "./dom.js";
import { downloadSvg } from "./download.js";
import { box, moved, paintCanvas, paintSvg, paletteOf, text } from "./paint.js";
import { whenChanged } from "./state.js";
import { chains, cursor, selection } from "./timeline_cursor.js";
import { Frame, backdrop, underline } from "./timeline_shapes.js";

const DRAG = 4; // pixels that a press may move and still be a click
const SWATCH = [22, 16];

/** Returns its `element`, and a function to `save` it as SVG. */
export function timeline(state) {
  const [still, moving] = [h("canvas"), h("canvas")];
  const stack = h("div.pv-timeline", { role: "img" }, still, moving);
  const legend = h("div.pv-row.pv-legend.pv-muted");
  const element = h("div", {}, stack, legend);
  let [width, palette, frame, selected] = [0, null, null, []];

  const drawStill = whenChanged((run) => {
    frame = new Frame(run, state.window, width);
    stack.style.height = `${frame.height}px`;
    stack.setAttribute("aria-label", `Timeline of ${run.pass.title}`);
    stack.dataset.window = state.window.join(" ");
    paintCanvas(
      still,
      width,
      frame.height,
      [...backdrop(state, frame), ...chains(state, frame)],
      palette,
    );
  });
  const drawSelection = whenChanged(() => (selected = selection(state, frame)));
  const drawLegend = whenChanged(({ axis }) => {
    const swatch = (sample) =>
      paintSvg(...SWATCH, moved(sample, SWATCH[0] / 2, SWATCH[1] / 2), palette);
    const keys = legendKeys().map(([sample, label]) => h("span.pv-key", {}, swatch(sample), label));
    fill(legend, keys, h("span", {}, axis.assumptions));
  });

  function legendKeys() {
    const { pass, secondStages } = state.run;
    const sample = box(-9, -6, 18, 12, { fill: "forward", radius: 2 });
    const second = [sample, underline(sample, { fill: "on_forward" })];
    const strip = [box(-9, -4, 18, 8, { fill: "memory" })];
    const held = pass.memoryUnit === "bytes" ? "memory held" : "micro-batches in flight";
    return [
      ...pass.keys,
      secondStages.size > 0 && frame.band >= 16 && [second, "every second stage of a rank"],
      frame.strip > 0 && [strip, held],
    ].filter(Boolean);
  }

  function draw() {
    const { run } = state;
    element.hidden = !run.rows.length;
    width ||= stack.clientWidth;
    if (element.hidden || !width) return;
    palette ??= paletteOf(element, state.scene.patterns);
    drawStill(run, state.window, width, palette, state.follow, state.critical);
    drawSelection(frame, state.subject);
    drawLegend(run, palette);
    paintCanvas(moving, width, frame.height, [...cursor(state, frame), ...selected], palette);
  }

  function repaint() {
    const fresh = paletteOf(element, state.scene.patterns);
    if (palette?.colour("ink") !== fresh.colour("ink")) palette = fresh;
    width = stack.clientWidth;
    state.set({});
  }

  function save() {
    const { pass, axis } = state.run;
    const shapes = [backdrop(state, frame), chains(state, frame), cursor(state, frame), selected];
    const page = [
      text(12, 18, pass.title, { size: 16, bold: true }),
      text(12, 38, pass.subtitle, { fill: "muted" }),
      ...moved(shapes.flat(), 0, 54),
    ];
    let [x, y] = [12, frame.height + 70];
    for (const [sample, label] of legendKeys()) {
      const room = SWATCH[0] + 14 + 6.2 * label.length;
      if (x + room > width) [x, y] = [12, y + 20];
      page.push(...moved(sample, x + SWATCH[0] / 2, y), text(x + SWATCH[0] + 2, y, label));
      x += room;
    }
    page.push(text(12, y + 22, axis.assumptions, { fill: "muted" }));
    const paper = box(0, 0, width, y + 40, { fill: "background" });
    downloadSvg(paintSvg(width, paper.height, [paper, ...page], palette), "timeline");
  }

  onResize(stack, repaint, state.signal);
  onThemeChange(repaint, state.signal);
  state.subscribe(draw);
  listenToPointer(moving, state, () => frame);
  return { element, save };
}

/** A click selects. A drag scrubs, or pans where the view is zoomed, except along the ruler. */
function listenToPointer(canvas, state, currentFrame) {
  let press = null;

  function subjectUnder({ offsetX, offsetY }) {
    const frame = currentFrame();
    const rank = frame.rank(offsetY);
    const inside = rank in state.run.rows && offsetX >= frame.left && offsetX <= frame.right;
    return inside ? state.run.subjectAt(rank, frame.time(offsetX)) : null;
  }

  function scrub({ offsetX }) {
    const { clocked, makespan } = state.run.axis;
    const [from, to] = state.window;
    const time = Math.min(Math.max(currentFrame().time(offsetX), from), to, makespan);
    state.set({ time: clocked ? Math.max(Math.floor(time), from) : time, playing: false });
  }

  canvas.addEventListener("pointerdown", (pointer) => {
    if (pointer.button !== 0) return;
    canvas.setPointerCapture(pointer.pointerId);
    press = { x: pointer.offsetX, onRuler: pointer.offsetY < currentFrame().top, dragged: false };
    if (press.onRuler) scrub(pointer);
  });
  canvas.addEventListener("pointermove", (pointer) => {
    if (!press) {
      const subject = subjectUnder(pointer);
      canvas.title = subject ? state.run.explain(subject).headline : "";
      canvas.style.cursor = pointer.offsetY < currentFrame().top ? "ew-resize" : "pointer";
      return;
    }
    press.dragged ||= Math.abs(pointer.offsetX - press.x) > DRAG;
    if (!press.dragged) return;
    if (press.onRuler || !state.zoomed) return scrub(pointer);
    state.pan((press.x - pointer.offsetX) / currentFrame().scale);
    press.x = pointer.offsetX;
  });
  canvas.addEventListener("pointerup", (pointer) => {
    if (press && !press.dragged && !press.onRuler) state.select(subjectUnder(pointer));
    press = null;
  });
  canvas.addEventListener("pointercancel", () => (press = null));

  // A plain wheel must go on scrolling the notebook.
  function onWheel(wheel) {
    const frame = currentFrame();
    const sideways = wheel.shiftKey || Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY);
    if (wheel.ctrlKey || wheel.metaKey) {
      state.zoom(
        Math.exp(-Math.max(Math.min(wheel.deltaY, 40), -40) / 100),
        frame.time(wheel.offsetX),
      );
    } else if (sideways && state.zoomed) state.pan((wheel.deltaX || wheel.deltaY) / frame.scale);
    else return;
    wheel.preventDefault();
  }
  canvas.addEventListener("wheel", onWheel, { passive: false });
}
