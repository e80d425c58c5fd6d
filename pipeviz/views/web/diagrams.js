// The card under the timeline: it shows one view at a time, at a size that can be read.

/** @import { Run } from "./run.js" */
/** @import { State } from "./state.js" */
import {
  button,
  download,
  fill,
  group,
  h,
  keepFocus,
  onResize,
  setPressed,
  uniqueId,
} from "./dom.js";
import { FoldedGraph } from "./folded_graph.js";
import { whenChanged } from "./state.js";
import { GRAPH_VIEWS, OTHER_VIEWS, contentsOf, offeredViews, openTask } from "./views.js";

// A drawing fills the card's width, or scrolls if that takes less than the smallest scale.
// It grows past its own size only as far as all of it stays in sight.
const [SMALLEST_FIT, LARGEST_FIT, SCROLLING] = [0.75, 2, 0.85];
const SMALLEST_WHOLE = 0.72; // a folded graph shrinks this far to show all of its height
const ZOOM_STEP = 1.3;
const LOOKS = ["fill", "stroke", "stroke-width", "stroke-dasharray", "opacity", "visibility"];
const PHASES = "Faded: not made yet. Violet: the gradient is here, or pale if it has been.";
const MODULES = " Click a folded module to open it.";
const FAILURE = " Red outline: it raised here.";
const BADGES = " A portal’s badge: its lives, or ∇ for a gradient.";

/**
 * Python escaped every name in this markup. Patterns get ids that no hidden copy can share.
 * @param {string} markup
 */
function parse(markup) {
  const svg = new DOMParser().parseFromString(markup, "image/svg+xml").querySelector("svg");
  if (!svg) return null;
  for (const pattern of svg.querySelectorAll("pattern")) {
    const users = svg.querySelectorAll(`[fill="url(#${pattern.id})"]`);
    pattern.id = uniqueId();
    for (const user of users) user.setAttribute("fill", `url(#${pattern.id})`);
  }
  return document.adoptNode(svg);
}

/**
 * A copy of an `<svg>` on the page that needs neither the page's styles nor its theme.
 * @param {SVGSVGElement} svg
 */
function selfContained(svg) {
  const copy = /** @type {SVGSVGElement} */ (svg.cloneNode(true));
  copy.removeAttribute("style");
  const copies = copy.querySelectorAll("rect, path, text");
  svg.querySelectorAll("rect, path, text").forEach((shape, index) => {
    const style = getComputedStyle(shape);
    for (const look of LOOKS) {
      copies[index].setAttribute(look, style.getPropertyValue(look).replaceAll('"', ""));
    }
  });
  return copy;
}

/**
 * Scroll a shape that is out of sight to the middle of its viewport.
 * @type {(shape: Element, viewport: Element) => void}
 */
function bringIntoSight(shape, viewport) {
  const [inner, outer] = [shape, viewport].map((each) => each.getBoundingClientRect());
  /** @type {(low: "left" | "top", high: "right" | "bottom") => number} */
  function distance(low, high) {
    const hidden = inner[low] < outer[low] || inner[high] > outer[high] - 16;
    return hidden ? (inner[low] + inner[high] - outer[low] - outer[high]) / 2 : 0;
  }
  viewport.scrollBy(distance("left", "right"), distance("top", "bottom"));
}

/**
 * What the colours and signs of a graph mean.
 * @type {(run: Run, svg: SVGSVGElement) => string}
 */
function keyTo({ portals, pass }, svg) {
  const opens = svg.querySelector("[data-opens][data-role=box]");
  const extras = [opens && MODULES, portals.size && BADGES, pass.visits.failed !== null && FAILURE];
  return PHASES + extras.filter(Boolean).join("");
}

/**
 * The card, with its tabs and tools.
 * @param {State} state
 */
export function diagrams(state) {
  let shown = "";
  /** @type {SVGSVGElement | null} */
  let svg = null;
  /** @type {(() => unknown) | null | undefined} */
  let update = null;
  /** @type {number | null} */
  let zoom = null;
  const folded = new FoldedGraph(state);
  const viewport = h("div.pv-viewport");
  const [caption, key] = [h("div.pv-muted"), h("div.pv-muted")];
  const [graphTabs, otherTabs] = [GRAPH_VIEWS, OTHER_VIEWS].map((views) =>
    Object.entries(views).map(([view, hint]) => button(view, hint, () => state.set({ view }))),
  );
  const graphLabel = h("b", {}, "Graph");
  const tools = h(
    "div.pv-row.pv-end",
    {},
    group(
      "zoom the diagram",
      button("−", "Smaller", () => resize(scale() / ZOOM_STEP), "make the diagram smaller"),
      button("fit", "Show all of it", () => resize(wholeScale()), "fit the diagram"),
      button("+", "Larger", () => resize(scale() * ZOOM_STEP), "make the diagram larger"),
    ),
    button(
      "SVG",
      "Save this view as it looks now",
      () => svg && download(`${shown}.svg`, selfContained(svg)),
      "save the diagram as SVG",
    ),
  );
  const tabs = [graphLabel, group("autograd graph", graphTabs), group("other views", otherTabs)];
  const element = h(
    "div.pv-card.pv-diagrams",
    {},
    h("div.pv-row", {}, tabs, tools),
    caption,
    viewport,
    key,
  );

  const natural = () => svg?.viewBox.baseVal ?? { width: 1, height: 1 };
  const scale = () => (svg?.getBoundingClientRect().width ?? 1) / natural().width;
  const wholeScale = () =>
    Math.min(viewport.clientWidth / natural().width, viewport.offsetHeight / natural().height);

  /**
   * Go to a chosen scale, or with null to the one that suits the card.
   * @param {number | null} chosen
   */
  function resize(chosen) {
    if (!svg) return;
    zoom = chosen && Math.min(Math.max(chosen, 0.02), 4);
    const fits = viewport.offsetWidth / natural().width >= SMALLEST_FIT;
    const isFolded = shown === "ops";
    const least = isFolded && wholeScale() >= SMALLEST_WHOLE ? wholeScale() : 1;
    const largest = Math.min(Math.max(wholeScale(), least), isFolded ? 1.25 : LARGEST_FIT);
    const pixels = (/** @type {number} */ factor) => `${Math.floor(natural().width * factor)}px`;
    svg.style.width = zoom || !fits ? pixels(zoom ?? SCROLLING) : `min(100%, ${pixels(largest)})`;
  }

  const show = whenChanged((/** @type {Run} */ run, /** @type {string} */ view) => {
    const offered = offeredViews(state);
    for (const tab of [...graphTabs, ...otherTabs]) {
      tab.hidden = !offered.includes(tab.textContent);
      setPressed(tab, tab.textContent === view);
    }
    graphLabel.hidden = graphTabs.every((tab) => tab.hidden);
    const contents = contentsOf(state, view, folded);
    svg = contents.svg ? parse(contents.svg) : null;
    for (const part of [viewport, caption]) keepFocus(part);
    fill(viewport, svg ?? contents.content ?? h("div.pv-notice", {}, contents.notice));
    fill(caption, contents.caption);
    key.textContent = svg && view in GRAPH_VIEWS ? keyTo(run, svg) : "";
    tools.hidden = !svg;
    element.classList.toggle("pv-alone", !run.rows.length);
    if (view !== shown || !svg) viewport.scrollTo(0, 0);
    const kept = view === shown ? zoom : null;
    [shown, update] = [view, svg && contents.animate?.(svg)];
    resize(kept);
  });
  const reveal = whenChanged(
    (/** @type {unknown} */ shape) => shape instanceof Element && bringIntoSight(shape, viewport),
  );
  const refresh = whenChanged(() => reveal(update?.()));

  state.subscribe(() => {
    const { run } = state;
    const offered = offeredViews(state);
    const view = offered.includes(state.view) ? state.view : offered[0];
    element.hidden = !view;
    if (!view) return;
    const task = openTask(state);
    show(run, view, view === "ops" && folded.follow(task), view === "source" && run.stage(task));
    refresh(update, state.time, state.subject, state.follow);
  });
  onResize(viewport, () => resize(zoom), state.signal);
  dragToScroll(viewport);
  return element;
}

/** @param {HTMLElement} viewport */
function dragToScroll(viewport) {
  let travelled = 0;
  viewport.addEventListener("pointerdown", () => (travelled = 0));
  viewport.addEventListener("pointermove", (pointer) => {
    if (pointer.buttons !== 1 || !(pointer.target instanceof SVGElement)) return;
    travelled += Math.hypot(pointer.movementX, pointer.movementY);
    viewport.scrollBy(-pointer.movementX, -pointer.movementY);
  });
  // The end of a drag is not a click on whatever was dragged.
  viewport.addEventListener("click", (click) => travelled > 4 && click.stopPropagation(), true);
}
