// The mouse and the fingers on the timeline.

/** @import { State } from "./state.js" */
/** @import { Frame } from "./timeline_frame.js" */
import { UPDATE_BAR } from "./constants.js";
import { isBar } from "./timeline_shapes.js";
import { explain } from "./subjects.js";

const DRAG = 6; // pixels that a press may move and still be a click
const CLOSEST = 24; // fingers that are nearer than this count as this far apart

/**
 * A click selects. A drag scrubs, or pans where the view is zoomed, except along the ruler.
 * Two fingers zoom and pan, and leave the cursor where it was.
 * @param {HTMLElement} canvas
 * @param {State} state
 * @param {() => Frame} frame
 */
export function listenToPointers(canvas, state, frame) {
  /** @type {Map<number, [x: number, y: number]>} where each pointer that is down was last */
  const down = new Map();
  /** @type {{ x: number, onRuler: boolean, dragged: boolean, undo: () => void } | null} */
  let press = null;

  /** @param {PointerEvent} pointer */
  function subjectUnder({ offsetX, offsetY }) {
    const now = frame();
    const rank = now.rank(offsetY);
    const { run } = state;
    const bar = run.pass.updates.find(
      (task) =>
        run.rank(task) === rank &&
        isBar(run, now, task) &&
        Math.abs(now.left + (run.axis.start[task] - now.from) * now.scale - offsetX) <= UPDATE_BAR,
    );
    if (bar !== undefined) return { event: bar };
    const inside = rank in run.rows && offsetX >= now.left && offsetX <= now.right;
    return inside ? run.subjectAt(rank, now.time(offsetX)) : null;
  }

  /** @param {PointerEvent} pointer */
  function scrub({ offsetX }) {
    const { clocked, makespan } = state.run.axis;
    const [from, to] = state.window;
    const time = Math.min(Math.max(frame().time(offsetX), from), to, makespan);
    state.seek(clocked ? Math.max(Math.floor(time), from) : time);
  }

  function fingers() {
    const [[x, y], [otherX, otherY]] = down.values();
    const apart = Math.max(Math.hypot(x - otherX, y - otherY), CLOSEST);
    return { middle: (x + otherX) / 2, apart };
  }

  /** @param {PointerEvent} pointer */
  function pinch({ pointerId, offsetX, offsetY }) {
    const before = fingers();
    down.set(pointerId, [offsetX, offsetY]);
    const after = fingers();
    state.zoom(after.apart / before.apart, frame().time(before.middle));
    state.pan((before.middle - after.middle) / frame().scale);
  }

  canvas.addEventListener("pointerdown", (pointer) => {
    if (pointer.button !== 0) return;
    canvas.setPointerCapture(pointer.pointerId);
    down.set(pointer.pointerId, [pointer.offsetX, pointer.offsetY]);
    if (down.size > 1) {
      press?.undo(); // the first finger of a pinch seemed to be alone
      press = null;
      return;
    }
    const { time, selection } = state;
    const onRuler = pointer.offsetY < frame().top;
    const undo = () => state.set({ time, selection });
    press = { x: pointer.offsetX, onRuler, dragged: false, undo };
    if (onRuler) scrub(pointer);
  });
  canvas.addEventListener("pointermove", (pointer) => {
    if (!down.has(pointer.pointerId)) {
      const subject = subjectUnder(pointer);
      canvas.title = subject ? explain(state.run, subject).headline : "";
      canvas.style.cursor = pointer.offsetY < frame().top ? "ew-resize" : "pointer";
      return;
    }
    if (down.size > 1) return pinch(pointer);
    down.set(pointer.pointerId, [pointer.offsetX, pointer.offsetY]);
    if (!press) return;
    press.dragged ||= Math.abs(pointer.offsetX - press.x) > DRAG;
    if (!press.dragged) return;
    if (press.onRuler || !state.zoomed) return scrub(pointer);
    state.pan((press.x - pointer.offsetX) / frame().scale);
    press.x = pointer.offsetX;
  });
  canvas.addEventListener("pointerup", (pointer) => {
    if (press && !press.dragged && !press.onRuler) state.select(subjectUnder(pointer));
    down.delete(pointer.pointerId);
    press = null;
  });
  canvas.addEventListener("pointercancel", (pointer) => {
    press?.undo(); // the finger was scrolling the page
    down.delete(pointer.pointerId);
    press = null;
  });
  // The browser would take two fingers that drift up or down for a scroll.
  /** @param {TouchEvent} touch */
  const keepPinch = (touch) => down.size > 1 && touch.cancelable && touch.preventDefault();
  canvas.addEventListener("touchmove", keepPinch, { passive: false });

  // A plain wheel must go on scrolling the notebook.
  /** @param {WheelEvent} wheel */
  function onWheel(wheel) {
    const sideways = wheel.shiftKey || Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY);
    if (wheel.ctrlKey || wheel.metaKey) {
      const turn = Math.max(Math.min(wheel.deltaY, 40), -40);
      state.zoom(Math.exp(-turn / 100), frame().time(wheel.offsetX));
    } else if (sideways && state.zoomed) state.pan((wheel.deltaX || wheel.deltaY) / frame().scale);
    else return;
    wheel.preventDefault();
  }
  canvas.addEventListener("wheel", onWheel, { passive: false });
}
