// Links a drawing that has a time axis (memory, portals) to the cursor and the selection.

/** @import { TimeScale } from "./scene.js" */
/** @import { State } from "./state.js" */
import { svgElement } from "./dom.js";
import { subjectNamed } from "./subjects.js";

/**
 * Returns a function that brings the drawing up to date.
 * @param {State} state
 * @param {SVGSVGElement} svg
 * @param {TimeScale} scale
 */
export function liveChart(state, svg, { start, end, left, right, top, bottom }) {
  const { run } = state;
  /** @param {number} time */
  const x = (time) =>
    left + Math.min(Math.max((time - start) / (end - start), 0), 1) * (right - left);
  /** @param {string} name */
  const strip = (name) =>
    svg.appendChild(svgElement("rect", { class: name, y: top, height: bottom - top }));
  const [veil, chosen, cursor] = ["pv-veil", "pv-chosen", "pv-cursor"].map(strip);
  // Titles must stay readable where the veil passes over them.
  svg.append(...svg.querySelectorAll("text:not([data-task], [data-portal])"));
  const parts = [...svg.querySelectorAll("[data-task]")].map((shape) => {
    const action = shape.getAttribute("data-task") ?? "";
    return { shape, action, microbatch: Number(action.split(/\D/)[1]) };
  });

  /** @type {(rect: Element, from: number, width: number) => void} */
  function place(rect, from, width) {
    rect.setAttribute("x", String(from));
    rect.setAttribute("width", String(Math.max(width, 0)));
  }

  svg.addEventListener("click", ({ target, clientX, clientY }) => {
    const subject = subjectNamed(run, parts.find(({ shape }) => shape === target)?.action ?? "");
    if (subject) return state.select(subject);
    const point = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM()?.inverse());
    if (point.x < left || point.x > right || point.y < top || point.y > bottom) return;
    const time = start + ((point.x - left) / (right - left)) * (end - start);
    state.seek(run.axis.clocked ? Math.floor(time) : time);
  });

  return function update() {
    const { time, horizon, finished, subject, task, follow } = state;
    const span = subject && run.span(subject);
    place(veil, x(horizon), finished ? 0 : right - x(horizon));
    place(cursor, x(time) - 0.75, finished ? 0 : 1.5);
    place(chosen, x(span?.start ?? 0), span ? x(span.end) - x(span.start) : 0);
    for (const { shape, action, microbatch } of parts) {
      const own = shape.hasAttribute("data-body") && task !== null && action === run.action(task);
      shape.classList.toggle("pv-selected", own);
      shape.classList.toggle("pv-aside", follow !== null && microbatch !== follow);
    }
  };
}
