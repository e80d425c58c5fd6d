// Links a drawing that has a time axis (memory, portals) to the cursor and the selection.

import { svgElement } from "./dom.js";

/** Takes the drawing's time scale. Returns a function that brings the drawing up to date. */
export function liveChart(state, svg, { start, end, left, right, top, bottom }) {
  const { run } = state;
  const x = (time) =>
    left + Math.min(Math.max((time - start) / (end - start), 0), 1) * (right - left);
  const strip = (name) =>
    svg.appendChild(svgElement("rect", { class: name, y: top, height: bottom - top }));
  const [veil, chosen, cursor] = ["pv-veil", "pv-chosen", "pv-cursor"].map(strip);
  // Titles must stay readable where the veil passes over them.
  svg.append(...svg.querySelectorAll("text:not([data-task], [data-portal])"));
  const parts = [...svg.querySelectorAll("[data-task]")].map((shape) => ({
    shape,
    microbatch: Number(shape.dataset.task.split(/\D/)[1]),
  }));

  function place(rect, from, width) {
    rect.setAttribute("x", from);
    rect.setAttribute("width", Math.max(width, 0));
  }

  svg.addEventListener("click", ({ target, clientX, clientY }) => {
    const subject = target.dataset.task && run.find(target.dataset.task);
    if (subject) return state.select(subject);
    const point = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
    if (point.x < left || point.x > right || point.y < top || point.y > bottom) return;
    const time = start + ((point.x - left) / (right - left)) * (end - start);
    state.set({ time: run.axis.clocked ? Math.floor(time) : time, selection: "", playing: false });
  });

  return function update() {
    const { time, horizon, finished, subject, task, follow } = state;
    const span = subject && run.span(subject);
    place(veil, x(horizon), finished ? 0 : right - x(horizon));
    place(cursor, x(time) - 0.75, finished ? 0 : 1.5);
    place(chosen, x(span?.start ?? 0), span ? x(span.end) - x(span.start) : 0);
    for (const { shape, microbatch } of parts) {
      const own =
        "body" in shape.dataset && task !== null && shape.dataset.task === run.action(task);
      shape.classList.toggle("pv-selected", own);
      shape.classList.toggle("pv-aside", follow !== null && microbatch !== follow);
    }
  };
}
