// A badge beside each portal that is in use: its lives, or ∇ while it holds a gradient.

import { svgElement } from "./dom.js";
import { whenChanged } from "./state.js";

const SIZE = 16;
const HOLDS = { "∇": "gradient", 0: "nothing" };

/** Returns a function that brings the badges up to date. `parts` are the graph's shapes. */
export function portalBadges(state, svg, parts) {
  const { run } = state;
  const layer = svg.appendChild(svgElement("g", { class: "pv-badges" }));
  const ports = new Map();
  for (const { shape, edge, body, nodes } of parts) {
    if (!edge && !body && nodes.length === 1 && !ports.has(nodes[0])) ports.set(nodes[0], shape);
  }

  /** It sits at the end that the portal used last, of those that this drawing shows. */
  function badge(event) {
    const { portal, mark, name, status } = run.pass.portals[event];
    const used = run.portals.get(portal).filter((each) => run.axis.at[each] <= run.axis.at[event]);
    const port = used.map((each) => ports.get(run.events.node[each])).findLast(Boolean);
    if (!port) return [];
    const [x, y] = [port.getAttribute("x") - SIZE, port.getAttribute("y") - 4];
    return svgElement(
      "g",
      { "data-holds": HOLDS[mark] ?? "tensor", transform: `translate(${x} ${y})` },
      svgElement("title", {}, `${name} ${status}`),
      svgElement("rect", { width: SIZE, height: SIZE, rx: 4 }),
      svgElement("text", { x: SIZE / 2, y: 12, "text-anchor": "middle", "font-size": 12 }, mark),
    );
  }

  let inUse = [];
  const draw = whenChanged(() => layer.replaceChildren(...inUse.flatMap(badge)));
  return () => {
    inUse = state.finished ? [] : run.portalsAt(state.horizon);
    draw(inUse.join());
  };
}
