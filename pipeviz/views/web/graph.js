// Brings a drawing of the autograd graph to life: it grows, and then the gradient travels back.
//
// The SVG comes from Python, and its shapes say what they stand for: `data-task`, `data-nodes`,
// `data-edge` and `data-role`. This sets `data-phase` on them; diagrams.css gives each its look.

/** @import { Now } from "./gradient.js" */
/** @import { State } from "./state.js" */
import { Gradient, numbersIn } from "./gradient.js";
import { portalBadges } from "./graph_badges.js";

/**
 * `byTask` is for the drawing with one box per task. Where several tasks or modules share a
 * drawing, `cell` says which task it shows now, and `nodeAt` gives the node at each of its places.
 * @typedef {{ byTask?: boolean, cell?: string, nodeAt?: (place: number) => number }} Options
 */

/** One shape. A `body` is the box of a task's layers, or its words: it shows the task there. */
export class Part {
  look = "";

  /**
   * @param {SVGElement} shape
   * @param {number[]} nodes
   * @param {number[]} tasks those of its stage and micro-batch
   */
  constructor(shape, nodes, tasks) {
    this.shape = shape;
    this.nodes = nodes;
    this.tasks = tasks;
    this.role = shape.dataset.role ?? "";
    this.edge = "edge" in shape.dataset;
    this.body = "body" in shape.dataset || this.role === "name" || this.role === "clock";
    this.width = Number(shape.getAttribute("width"));
  }
}

/**
 * The moment that a drawing shows. A task's own drawing shows all that the selected task does.
 * @type {(state: State, options: Options) => Now}
 */
function momentOf({ run, time, horizon, finished, subject }, { cell }) {
  const { start, end, visited } = run.axis;
  const { task } = run.pass.visits;
  const chosen = subject?.event ?? -1;
  if (finished) return { horizon: Infinity, isCurrent: () => false };
  if (!run.rows.length) return { horizon, isCurrent: (at) => visited[at] === Math.floor(time) };
  if (cell && chosen >= 0 && run.isTask(chosen) && time === start[chosen]) {
    return { horizon: end[chosen] * (1 - 1e-12), isCurrent: (at) => task[at] === chosen };
  }
  return { horizon, isCurrent: (at) => Boolean(cell) && time < end[task[at] ?? -1] };
}

/**
 * A running task's letter, or else as for any box.
 * @type {(part: Part, state: State) => string}
 */
function phaseOfBody({ tasks }, { run, time, horizon }) {
  const { start, end } = run.axis;
  const latest = tasks.findLast((task) => start[task] <= time && run.events.letter[task] !== "U");
  if (latest === undefined) return horizon < start[tasks[0]] ? "future" : "";
  if (time < end[latest]) return run.events.letter[latest];
  return "BIW".includes(run.events.letter[latest]) ? "passed" : "";
}

/** The node of the selected event. Without tasks, the cursor is always on some event. */
export function currentNode(/** @type {State} */ { run, subject, time, finished }) {
  const step = run.rows.length || finished ? undefined : run.order[Math.floor(time) - 1];
  return run.events.node[subject?.event ?? step ?? -1] ?? null;
}

/**
 * Select what a shape did last: one of its node's events, or else one of its tasks.
 * Another click goes on to the next of them.
 * @type {(state: State, part: Part) => void}
 */
function select(state, { body, edge, nodes, tasks }) {
  const { run, finished, horizon, subject } = state;
  const own = !body && !edge && nodes.length === 1 && run.nodeEvents.get(nodes[0]);
  const events = own || tasks;
  const again = own ? events.indexOf(subject?.event ?? -1) : -1;
  const begun = (/** @type {number} */ event) => !finished && run.timeOf({ event }) <= horizon;
  const event = again < 0 ? events.findLast(begun) : events[again + 1];
  if (events.length) state.select({ event: event ?? events[0] });
}

/** @type {(svg: SVGSVGElement, state: State, options: Options) => Part[]} */
function partsOf(svg, { run }, { cell, nodeAt }) {
  // Shapes of one box or task share their lists, so each list is looked at once in a frame.
  /** @type {Record<string, number[]>} */
  const lists = {};
  /** @type {NodeListOf<SVGElement>} */
  const shapes = svg.querySelectorAll("[data-task], [data-nodes]");
  return [...shapes].map((shape) => {
    const { nodes, task = cell ?? "" } = shape.dataset;
    lists[`nodes ${nodes}`] ??= numbersIn(nodes).map((place) => nodeAt?.(place) ?? place);
    lists[task] ??= run.tasksOfCell(task);
    return new Part(shape, lists[`nodes ${nodes}`], lists[task]);
  });
}

/**
 * Returns a function that brings the drawing up to date, and gives the shape to keep in sight.
 * @param {State} state
 * @param {SVGSVGElement} svg
 * @param {Options} options
 */
export function liveGraph(state, svg, options) {
  const { run } = state;
  const { visits } = run.pass;
  const gradient = new Gradient(
    visits,
    run.axis,
    (task) => !options.cell || run.cell(task) === options.cell,
  );
  const parts = partsOf(svg, state, options);
  const showBadges = portalBadges(state, svg, parts);
  // At its end, a run shows as a plain picture, unless there is a failure to look at.
  const keepsColours = visits.failed !== null && !options.byTask;

  svg.addEventListener("click", ({ target }) => {
    const part = parts.find(({ shape }) => shape === target);
    if (part && !("opens" in part.shape.dataset)) select(state, part);
  });

  return function update() {
    const { finished, subject, task, follow } = state;
    const [now, node] = [momentOf(state, options), currentNode(state) ?? -1];
    /** @type {Map<number[], ReturnType<Gradient["ofBox"]>>} */
    const boxes = new Map();
    /** @param {number[]} nodes */
    function boxOf(nodes) {
      const box = boxes.get(nodes) ?? gradient.ofBox(nodes, now);
      boxes.set(nodes, box);
      return box;
    }

    /** @param {Part} part */
    function phaseOf(part) {
      const { nodes, tasks } = part;
      if (finished && (!keepsColours || part.body)) return "";
      if (part.body) return phaseOfBody(part, state);
      const byTask = tasks.length > 0 && (options.byTask || !nodes.length);
      if (byTask && now.horizon < run.axis.start[tasks[0]]) return "future";
      if (!nodes.length) return "";
      let phase = part.edge ? gradient.ofLine(nodes, now) : boxOf(nodes).phase;
      const current = part.edge ? undefined : boxOf(nodes).current;
      if (current !== undefined) phase = run.events.letter[visits.task[current] ?? -1] ?? "B";
      return byTask && phase === "future" ? "" : phase;
    }

    /** @param {Part} part */
    function isSelected({ body, edge, nodes, tasks, role }) {
      if (!body) return !edge && role !== "frame" && role !== "progress" && nodes.includes(node);
      const isOwn = task !== null && tasks.includes(task);
      return isOwn && (Boolean(options.byTask) || run.isTask(subject?.event ?? -1));
    }

    /** @type {(SVGElement | undefined)[]} */
    let [selected, active] = [];
    for (const part of parts) {
      const { shape, role, nodes } = part;
      const [phase, chosen] = [phaseOf(part), isSelected(part)];
      const failed = role === "box" && gradient.hasFailed(nodes, now);
      const microbatch = options.cell ? null : run.events.microbatch[part.tasks[0]];
      const aside = follow !== null && (microbatch ?? follow) !== follow;
      const share = role === "progress" && !finished ? boxOf(nodes).share % 1 : 0;
      const running = phase.length === 1;
      if ((chosen && role !== "title") || failed) selected ??= shape;
      if (running && !aside && role === "box") active ??= shape;

      const look = `${phase} ${chosen} ${aside} ${failed} ${share}`;
      if (look === part.look) continue;
      part.look = look;
      shape.dataset.phase = phase;
      shape.classList.toggle("pv-selected", chosen && (role !== "" || nodes.length === 1));
      shape.classList.toggle("pv-aside", aside);
      shape.classList.toggle("pv-failed", failed);
      if (role === "progress") shape.setAttribute("width", String(share * part.width));
      if (role === "name" && shape.lastChild instanceof Text) {
        shape.lastChild.replaceData(0, 1, running ? phase : "F");
      }
    }
    showBadges();
    return selected ?? active;
  };
}
