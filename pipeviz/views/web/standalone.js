// Runs a widget without a kernel, on a small stand-in for the widget's model.

/** @import { Host, Model } from "./widget.js" */

/**
 * Only the widget itself changes these values, so there is nobody to tell or to listen to.
 * @template Traits
 * @param {Traits} values
 * @returns {Model<Traits>}
 */
function localModel(values) {
  return {
    get: (name) => values[name],
    set: (name, value) => (values[name] = value),
    on() {},
    off() {},
    save_changes() {},
  };
}

/**
 * A widget that is the whole page gets the keys that are pressed while nothing has the focus.
 * @param {HTMLElement} el
 */
function forwardPageKeys(el) {
  document.addEventListener("keydown", (key) => {
    const root = el.querySelector(".pv");
    if (key.target !== document.body || key.key === "Tab" || !(root instanceof HTMLElement)) return;
    root.focus({ preventScroll: true });
    if (!root.dispatchEvent(new KeyboardEvent("keydown", key))) key.preventDefault();
  });
}

/**
 * Replace the static picture in each matching element by the widget, once that has drawn.
 * @template Traits
 * @param {string} selector
 * @param {(host: Host<Traits>) => unknown} render
 * @param {Traits} values
 */
export function mount(selector, render, values) {
  for (const el of document.querySelectorAll(`${selector}:not([data-mounted])`)) {
    if (!(el instanceof HTMLElement)) continue;
    el.dataset.mounted = "";
    if (el.matches("body.pv-page > div:only-of-type")) forwardPageKeys(el);
    const fallback = [...el.childNodes];
    Promise.resolve(render({ model: localModel({ ...values }), el })).then(() => {
      for (const node of fallback) node.remove();
    });
  }
}
