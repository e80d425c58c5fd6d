// Makes elements. Strings always become text nodes, so a name from a user is never read as HTML.

/** `h("div.pv-row", { title: "…", onclick }, "text", child)`; false and null are left out. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

/** An SVG element. Null attributes are left out, and numbers are rounded. */
export function svgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null) continue;
    element.setAttribute(name, typeof value === "number" ? +value.toFixed(2) : value);
  }
  return fill(element, ...children);
}

/** An id that no other widget on the page has. */
export const uniqueId = () => `pv-${Math.random().toString(36).slice(2)}`;

/** Replace an element's children. */
export function fill(element, ...children) {
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...present);
  return element;
}

/** A button. `hint` is its tooltip; `name` is read out where the label is only a symbol. */
export function button(label, hint, onclick, name) {
  const attributes = { type: "button", title: hint, "aria-label": name, onclick };
  return h("button.pv-button", attributes, label);
}

/** Buttons that belong together. */
export function group(label, ...buttons) {
  return h("div.pv-group", { role: "group", "aria-label": label }, buttons);
}

/** Show a button as switched on or off. */
export function setPressed(toggle, pressed) {
  toggle.setAttribute("aria-pressed", String(pressed));
}

/** The root of a widget. MathJax skips it, and its keys are no commands to the notebook. */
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

/** Call `listener` in the frame after `element` changes its size, until `signal` aborts. */
export function onResize(element, listener, signal) {
  const observer = new ResizeObserver(() => requestAnimationFrame(listener));
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}

/** Call `listener` when the page may have changed its theme, until `signal` aborts. */
export function onThemeChange(listener, signal) {
  const observer = new MutationObserver(listener);
  for (const element of [document.documentElement, document.body]) {
    observer.observe(element, { attributes: true });
  }
  signal.addEventListener("abort", () => observer.disconnect());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", listener, { signal });
}
