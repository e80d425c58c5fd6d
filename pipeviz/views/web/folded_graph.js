// The "ops" view: a graph folded by module, which opens on a click down to single operators.

/** @import { Child } from "./dom.js" */
/** @import { State } from "./state.js" */
/** @import { Step } from "./module_path.js" */
import { button, h, setPressed } from "./dom.js";
import { currentNode, liveGraph } from "./graph.js";
import { ModulePath } from "./module_path.js";

const LEFT_OUT =
  "This part is too large to bring along. Draw it with " +
  'pv.plot_graph(trace, "modules", stage=..., microbatch=..., module=...).';

export class FoldedGraph {
  #path = new ModulePath([], null);
  /** The task that shows, as its forward action; "" in a run without tasks. */
  #cell = "";
  /** @type {number[]} the node at each place */
  #nodes = [];
  /** @type {number | null} */
  #followed = null;
  /** Whether each step opens the modules around its node. */
  #zoomsIn = false;

  /** @param {State} state */
  constructor(state) {
    this.state = state;
  }

  /**
   * Catch up with the selection, and return a name for what shows then.
   * @param {number | undefined} task
   */
  follow(task) {
    const { run } = this.state;
    this.#cell = task === undefined ? "" : run.cell(task);
    const { pages = [], roots = {} } = run.pass.ops ?? {};
    const [root = null, nodes = []] = roots[this.#cell] ?? [];
    if (pages !== this.#path.pages || root !== this.#path.root) {
      this.#path = new ModulePath(pages, root);
    }
    this.#nodes = nodes;
    if (currentNode(this.state) !== this.#followed && this.#place >= 0) {
      this.#path.follow(this.#place, this.#zoomsIn ? Infinity : undefined);
    }
    this.#followed = currentNode(this.state);
    const way = this.#path.steps.map(({ start, module }) => `${start}+${module.size}`);
    return [this.#cell, this.#zoomsIn, ...way].join(" ");
  }

  /** Where the current node is, or -1. A weight may have several places; one on this page wins. */
  get #place() {
    const node = currentNode(this.state) ?? -1;
    const near = this.#nodes.indexOf(node, this.#path.start);
    return near >= 0 ? near : this.#nodes.indexOf(node);
  }

  /** @param {number | undefined} task */
  contents(task) {
    const { state } = this;
    const { page, start } = this.#path;
    const caption = this.#breadcrumbs(task);
    if (!state.run.pass.ops?.roots[this.#cell]) {
      return { caption, notice: "This task left no node in the graph." };
    }
    if (!page) return { caption, notice: LEFT_OUT };
    const [cell, nodes] = [this.#cell, this.#nodes];
    /** @param {SVGSVGElement} svg */
    const animate = (svg) => {
      this.#openOnClick(svg);
      return liveGraph(state, svg, { cell, nodeAt: (place) => nodes[start + place] });
    };
    return { svg: page.svg, caption, animate };
  }

  /** @param {() => void} change */
  #go(change) {
    this.#zoomsIn = false;
    change();
    this.state.set({});
  }

  /** @param {SVGSVGElement} svg */
  #openOnClick(svg) {
    const path = this.#path;
    /** @param {EventTarget | null} shape */
    const modulesOf = (shape) =>
      shape instanceof SVGElement ? path.page?.opens[Number(shape.dataset.opens)] : undefined;
    svg.setAttribute("role", "group"); // an image's parts could not be read out
    for (const box of svg.querySelectorAll(
      "rect[data-opens]:is([data-role=box], [data-role=frame])",
    )) {
      box.setAttribute("tabindex", "0");
      box.setAttribute("role", "button");
      box.setAttribute("aria-label", `open ${modulesOf(box)?.[0].name}`);
    }
    /** @param {Event} event */
    const open = (event) => {
      const copies = modulesOf(event.target);
      if (!copies) return;
      event.preventDefault();
      this.#go(() => path.open(copies, this.#place));
    };
    svg.addEventListener("click", open);
    svg.addEventListener("keydown", (key) => key.key === "Enter" && open(key));
  }

  /** @type {(task: number | undefined) => Child} */
  #breadcrumbs(task) {
    const { run } = this.state;
    const path = this.#path;
    const whole =
      task === undefined
        ? "whole graph"
        : `stage ${run.shown(run.stage(task))}, micro-batch ${run.shown(run.events.microbatch[task])}`;
    /** @type {(words: string, depth: number) => Child} */
    const link = (words, depth) =>
      depth === path.steps.length
        ? h("b", {}, words)
        : h("button.pv-link", { onclick: () => this.#go(() => path.close(depth)) }, words);
    /** @type {(step: Step, depth: number) => Child} */
    const crumb = ({ copies, module }, depth) => {
      if (copies.length === 1) return ["›", link(module.name, depth + 1)];
      const list = h(
        "select",
        {
          "aria-label": "which copy",
          onchange: () => this.#go(() => path.choose(depth, list.selectedIndex)),
        },
        copies.map((copy) => h("option", { selected: copy === module && "" }, copy.name)),
      );
      return ["›", list, depth + 1 < path.steps.length && link("back", depth + 1)];
    };
    const zoom = button("follow the node", "Open the module of each node that you step to", () => {
      [this.#zoomsIn, this.#followed] = [!this.#zoomsIn, null];
      this.state.set({});
    });
    setPressed(zoom, this.#zoomsIn);
    const isDeep = path.pages.length > 1;
    return h(
      "nav.pv-row",
      { "aria-label": "open modules" },
      link(whole, 0),
      path.steps.map(crumb),
      isDeep && task === undefined && h("span.pv-end", {}, zoom),
    );
  }
}
