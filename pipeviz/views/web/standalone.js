// Runs a widget without a kernel, on a small stand-in for the widget's model.

/** Only the widget itself changes these values, so there is nobody to tell or to listen to. */
function localModel(values) {
  return {
    get: (name) => values[name],
    set: (name, value) => (values[name] = value),
    on() {},
    off() {},
    save_changes() {},
  };
}

/** Replace the static picture in each matching element by the widget, once that has drawn. */
export function mount(selector, render, values) {
  for (const el of document.querySelectorAll(`${selector}:not([data-mounted])`)) {
    el.dataset.mounted = "";
    const fallback = [...el.childNodes];
    const rendered = render({ model: localModel({ ...values }), el });
    Promise.resolve(rendered).then(() => fallback.forEach((node) => node.remove()));
  }
}
