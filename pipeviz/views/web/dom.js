// Makes elements. Strings always become text nodes, so a name from a user is never read as HTML.

/** @typedef {Node | string | number | false | null | undefined | Children} Child */
/** @typedef {{ [index: number]: Child, length: number }} Children */
/**
 * Attributes by name, and listeners as "on" and their event's name.
 * @typedef {{ [Name in keyof HTMLElementEventMap as `on${Name}`]?:
 *   (event: HTMLElementEventMap[Name]) => void } & Record<string, unknown>} Attributes
 */
/**
 * The kind of element that a selector such as "input.pv-scrubber" names.
 * @template {string} Selector
 * @typedef {(Selector extends `${infer Tag}.${string}` ? Tag : Selector) extends
 *   infer Tag extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[Tag] : HTMLElement
 * } ElementOf
 */

/**
 * `h("div.pv-row", { title: "…", onclick }, "text", child)`; false and null are left out.
 * @template {string} Selector
 * @param {Selector} selector
 * @param {Attributes} attributes
 * @param {...Child} children
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (typeof value !== "function") element.setAttribute(name, String(value));
    else element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
  }
  return /** @type {ElementOf<Selector>} */ (fill(element, ...children));
}

/**
 * An SVG element. Null attributes are left out, and numbers are rounded.
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | null | undefined>} attributes
 * @param {...Child} children
 */
export function svgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null) continue;
    element.setAttribute(name, typeof value === "number" ? String(+value.toFixed(2)) : value);
  }
  return fill(element, ...children);
}

/** An id that no other widget on the page has. */
export const uniqueId = () => `pv-${Math.random().toString(36).slice(2)}`;

/** @type {(child: Child) => (Node | string)[]} */
const nodesIn = (child) => {
  if (Array.isArray(child)) return child.flatMap(nodesIn);
  if (child instanceof Node) return [child];
  return child || child === 0 ? [String(child)] : [];
};

/**
 * Replace an element's children.
 * @template {Element} Parent
 * @param {Parent} element
 * @param {...Child} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...nodesIn(children));
  return element;
}

/**
 * @param {string} label
 * @param {string | null} hint its tooltip
 * @param {(click: MouseEvent) => void} onclick
 * @param {string} [name] read out where the label is only a symbol
 */
export function button(label, hint, onclick, name) {
  const attributes = { type: "button", title: hint, "aria-label": name, onclick };
  return h("button.pv-button", attributes, label);
}

/**
 * Buttons that belong together.
 * @param {string} label
 * @param {...Child} buttons
 */
export function group(label, ...buttons) {
  return h("div.pv-group", { role: "group", "aria-label": label }, buttons);
}

/**
 * Show a button as switched on or off.
 * @param {Element} toggle
 * @param {boolean} pressed
 */
export function setPressed(toggle, pressed) {
  toggle.setAttribute("aria-pressed", String(pressed));
}

/**
 * The root of a widget. MathJax skips it, and the notebook does not see the keys pressed in it.
 * @param {string} className
 * @param {string} label
 */
export function widgetRoot(className, label) {
  return h(`div.pv.${className}.mathjax_ignore.tex2jax_ignore`, {
    role: "group",
    "aria-label": label,
    tabindex: 0,
    onkeydown(key) {
      // Saving and running cells must go on working.
      const runs = key.shiftKey && key.key === "Enter";
      if (!(runs || key.ctrlKey || key.metaKey || key.altKey)) key.stopPropagation();
    },
  });
}

/**
 * Call this before `part` loses its children. If one has the focus, the widget takes it over, so
 * that its keys go on working.
 * @param {Element} part
 */
export function keepFocus(part) {
  const root = part.closest(".pv");
  if (root instanceof HTMLElement && part.contains(document.activeElement)) {
    root.focus({ preventScroll: true });
  }
}

/**
 * Offer CSV text, or an `<svg>` element, to the user as a file.
 * @param {string} name
 * @param {string | SVGSVGElement} content
 */
export function download(name, content) {
  const isText = typeof content === "string";
  const text = isText ? content : new XMLSerializer().serializeToString(content);
  const href = URL.createObjectURL(
    new Blob([text], { type: isText ? "text/csv" : "image/svg+xml" }),
  );
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * A key's name, the same with and without Caps Lock or Shift.
 * @param {{ key: string }} event
 */
export const keyName = ({ key }) => (key.length === 1 ? key.toLowerCase() : key);

/**
 * Call `listener` in the frame after `element` changes its size, until `signal` aborts.
 * @param {Element} element
 * @param {() => void} listener
 * @param {AbortSignal} signal
 */
export function onResize(element, listener, signal) {
  const observer = new ResizeObserver(() => requestAnimationFrame(listener));
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}

/**
 * Call `listener` when the page may have changed its theme, until `signal` aborts.
 * @param {() => void} listener
 * @param {AbortSignal} signal
 */
export function onThemeChange(listener, signal) {
  const observer = new MutationObserver(listener);
  for (const element of [document.documentElement, document.body]) {
    observer.observe(element, { attributes: true });
  }
  signal.addEventListener("abort", () => observer.disconnect());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", listener, { signal });
}
