// The timeline: one canvas that is drawn once, under another that follows the cursor.

/** @import { Palette } from "./paint.js" */
/** @import { Shape } from "./shapes.js" */
/** @import { State } from "./state.js" */
import { download, fill, h, onResize, onThemeChange } from "./dom.js";
import { moved, paintCanvas, paintSvg, paletteOf } from "./paint.js";
import { whenChanged } from "./state.js";
import { chains, cursor, selection } from "./timeline_cursor.js";
import { Frame } from "./timeline_frame.js";
import { SWATCH, legendKeys, timelinePage } from "./timeline_page.js";
import { listenToPointers } from "./timeline_pointers.js";
import { backdrop } from "./timeline_shapes.js";

/**
 * Returns its `element`, and a function to `save` it as SVG.
 * @param {State} state
 */
export function timeline(state) {
  const [still, moving] = [h("canvas"), h("canvas")];
  const stack = h("div.pv-timeline", { role: "img" }, still, moving);
  const legend = h("div.pv-row.pv-legend.pv-muted");
  const element = h("div", {}, stack, legend);
  let width = 0;
  let frame = new Frame(state.run, state.window, width);
  /** @type {Palette} */
  let palette;
  /** @type {Shape[]} */
  let selected = [];

  const stillShapes = () => [...backdrop(state, frame), ...chains(state, frame)];
  const movingShapes = () => [...cursor(state, frame), ...selected];

  const drawStill = whenChanged(() => {
    frame = new Frame(state.run, state.window, width);
    stack.style.height = `${frame.height}px`;
    stack.setAttribute("aria-label", `Timeline of ${state.run.pass.title}`);
    stack.dataset.window = state.window.join(" ");
    paintCanvas(still, frame, stillShapes(), palette);
  });
  const drawSelection = whenChanged(() => (selected = selection(state, frame)));
  const drawLegend = whenChanged(() => {
    const keys = legendKeys(state, frame).map(([sample, label]) => {
      const centred = moved(sample, SWATCH.width / 2, SWATCH.height / 2);
      return h("span.pv-key", {}, paintSvg(SWATCH, centred, palette), label);
    });
    fill(legend, keys, h("span", {}, state.run.axis.assumptions));
  });

  function draw() {
    const { run, follow, critical } = state;
    element.hidden = !run.rows.length;
    width ||= stack.clientWidth;
    if (element.hidden || !width) return;
    palette ??= paletteOf(element, state.scene.patterns);
    drawStill(run, state.window, width, palette, follow, critical);
    drawSelection(frame, state.subject);
    drawLegend(run, palette, follow, critical);
    paintCanvas(moving, frame, movingShapes(), palette);
  }

  function repaint() {
    const fresh = paletteOf(element, state.scene.patterns);
    if (palette?.colour("ink") !== fresh.colour("ink")) palette = fresh;
    width = stack.clientWidth;
    state.set({});
  }

  function save() {
    const shapes = [...stillShapes(), ...movingShapes()];
    download("timeline.svg", timelinePage(state, frame, shapes, palette));
  }

  onResize(stack, repaint, state.signal);
  onThemeChange(repaint, state.signal);
  state.subscribe(draw);
  listenToPointers(moving, state, () => new Frame(state.run, state.window, width));
  return { element, save };
}
