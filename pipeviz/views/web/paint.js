// Puts plain shapes (as in views/drawing/shapes.py) on a canvas, or into an SVG element.

import { svgElement, uniqueId } from "./dom.js";

const TILE = 8;
const DASH = [4, 4];
const BASELINE = 0.35; // from the middle of a line of text, in font sizes

export const box = (x, y, width, height, more) => ({ type: "box", x, y, width, height, ...more });
export const path = (points, more) => ({ type: "path", points, ...more });
export const text = (x, y, words, more) => ({ type: "text", x, y, text: words, ...more });

/** The same shapes, further right and down. */
export function moved(shapes, dx, dy) {
  return shapes.map((shape) =>
    shape.points
      ? { ...shape, points: shape.points.map(([x, y]) => [x + dx, y + dy]) }
      : { ...shape, x: shape.x + dx, y: shape.y + dy },
  );
}

/** The colours that the theme gives `element` now. `patterns` has each patterned role's tile. */
export function paletteOf(element, patterns) {
  const style = getComputedStyle(element);
  const known = {};
  const colour = (role) => (known[role] ??= style.getPropertyValue(`--pv-${role}`).trim());
  return { colour, patterns, tiles: {}, font: style.fontFamily };
}

function canvasPaint(context, palette, role) {
  if (!palette.patterns[role]) return palette.colour(role);
  if (!palette.tiles[role]) {
    const [outline, lineWidth] = palette.patterns[role];
    const scale = Math.ceil(devicePixelRatio);
    const tile = new OffscreenCanvas(TILE * scale, TILE * scale).getContext("2d");
    const [fillStyle, strokeStyle] = [role, `${role}_pattern`].map(palette.colour);
    Object.assign(tile, { fillStyle, strokeStyle, lineWidth, lineCap: "round" });
    tile.scale(scale, scale);
    tile.fillRect(0, 0, TILE, TILE);
    tile.stroke(new Path2D(outline));
    palette.tiles[role] = context.createPattern(tile.canvas, "repeat");
    palette.tiles[role].setTransform(new DOMMatrix().scale(1 / scale));
  }
  return palette.tiles[role];
}

/** Give a canvas a size in CSS pixels, and draw `shapes` alone on it. */
export function paintCanvas(canvas, width, height, shapes, palette) {
  const dots = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== dots[0] || canvas.height !== dots[1]) [canvas.width, canvas.height] = dots;
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  context.lineJoin = "round";
  for (const shape of shapes) {
    context.globalAlpha = shape.opacity ?? 1;
    if (shape.type === "text") {
      const { x, y, size = 12, anchor = "start", fill = "ink" } = shape;
      context.font = `${shape.bold ? "bold " : ""}${size}px ${palette.font}`;
      context.textAlign = anchor === "middle" ? "center" : anchor;
      context.fillStyle = palette.colour(fill);
      context.fillText(shape.text, x, y + BASELINE * size);
      continue;
    }
    if (shape.type === "box" && !shape.radius && !shape.stroke) {
      context.fillStyle = canvasPaint(context, palette, shape.fill);
      context.fillRect(shape.x, shape.y, shape.width, shape.height); // far quicker than a path
      continue;
    }
    context.beginPath();
    if (shape.points) for (const [x, y] of shape.points) context.lineTo(x, y);
    else if (shape.radius)
      context.roundRect(shape.x, shape.y, shape.width, shape.height, shape.radius);
    else context.rect(shape.x, shape.y, shape.width, shape.height);
    if (shape.fill) {
      context.fillStyle = canvasPaint(context, palette, shape.fill);
      context.fill();
    }
    if (shape.stroke) {
      context.strokeStyle = palette.colour(shape.stroke);
      context.lineWidth = shape.weight ?? 1;
      context.setLineDash(shape.dash ? DASH : []);
      context.stroke();
    }
  }
}

/** An `<svg>` that shows `shapes`, in fixed colours. */
export function paintSvg(width, height, shapes, palette) {
  const root = svgElement("svg", { width, height, viewBox: `0 0 ${width} ${height}` });
  root.setAttribute("font-family", palette.font);
  const paints = {};

  function paint(role) {
    if (!palette.patterns[role]) return role ? palette.colour(role) : "none";
    if (!paints[role]) {
      const [d, weight] = palette.patterns[role];
      const id = uniqueId();
      const size = { width: TILE, height: TILE };
      const stroke = palette.colour(`${role}_pattern`);
      const tile = [
        svgElement("rect", { ...size, fill: palette.colour(role) }),
        svgElement("path", { d, stroke, "stroke-width": weight, "stroke-linecap": "round" }),
      ];
      root.prepend(svgElement("pattern", { id, ...size, patternUnits: "userSpaceOnUse" }, ...tile));
      paints[role] = `url(#${id})`;
    }
    return paints[role];
  }

  for (const shape of shapes) {
    const { x, y, opacity, size = 12 } = shape;
    if (shape.type === "text") {
      const font = { "font-size": size, "font-weight": shape.bold ? "bold" : null };
      const place = { x, y: y + BASELINE * size, "text-anchor": shape.anchor };
      const look = { ...font, opacity, fill: paint(shape.fill ?? "ink") };
      root.append(svgElement("text", { ...place, ...look }, shape.text));
      continue;
    }
    const look = {
      opacity,
      fill: paint(shape.fill),
      stroke: shape.stroke && paint(shape.stroke),
      "stroke-width": shape.weight,
      "stroke-dasharray": shape.dash && DASH.join(" "),
    };
    const points = shape.points?.map((point) => point.map((value) => +value.toFixed(2))).join(" ");
    const frame = { x, y, width: shape.width, height: shape.height, rx: shape.radius };
    root.append(
      svgElement(points ? "polyline" : "rect", { ...(points ? { points } : frame), ...look }),
    );
  }
  return root;
}
