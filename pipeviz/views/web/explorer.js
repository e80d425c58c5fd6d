// The explorer: a timeline, a diagram and an explanation around one cursor and one selection.

/** @import { Scene } from "./scene.js" */
/** @import { Traits } from "./state.js" */
/** @import { Host } from "./widget.js" */
import { heading, options, transport } from "./controls.js";
import { diagrams } from "./diagrams.js";
import { fill, h, widgetRoot } from "./dom.js";
import { listenToKeys } from "./keys.js";
import { panel } from "./panel.js";
import { State } from "./state.js";
import { timeline } from "./timeline.js";

/**
 * The scene that Python packed: JSON, gzipped, in base 64.
 * @param {string} packed
 * @returns {Promise<Scene>}
 */
async function unpack(packed) {
  const characters = atob(packed);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

/** @param {Host<Traits & { _scene: string }>} host */
export async function render({ model, el }) {
  /** @type {HTMLElement | null} */
  let root = null;
  let life = new AbortController();

  async function show() {
    life.abort();
    const { signal } = (life = new AbortController());
    const scene = await unpack(model.get("_scene"));
    if (signal.aborted) return;

    const state = new State(model, scene, signal);
    const tracks = timeline(state);
    const top = h(
      "div.pv-card.pv-top",
      {},
      transport(state),
      options(state, tracks.save),
      tracks.element,
    );
    const fresh = widgetRoot("pv-explorer", "pipeline explorer");
    fill(fresh, heading(state), top, h("div.pv-below", {}, diagrams(state), panel(state)));
    listenToKeys(fresh, state);
    state.subscribe(() => {
      const { time, selection, axisName: axis } = state;
      top.hidden = !state.run.axis.at.length && scene.passCount < 2;
      Object.assign(fresh.dataset, { time, selection, axis, ready: "" });
    });
    if (root) root.replaceWith(fresh);
    else el.append(fresh);
    root = fresh;
    state.notify();
  }

  model.on("change:_scene", show);
  await show();
  return () => life.abort();
}
