// Looks things up in one run on one axis. Python worked out every value; see views/scene.
//
// An event is a number, its index in the run. Tasks are the events that have a letter.

/** @import { AxisName, Pass } from "./scene.js" */
import { formatMoment } from "./format.js";
import { grouped, lastUpTo } from "./lists.js";

/**
 * What can be selected: an event or a gap.
 * @typedef {{ event: number, gap?: undefined } | { gap: number, event?: undefined }} Subject
 */
/** @typedef {{ rank: number, start: number, end: number }} Span */

export class Run {
  /** @type {number[] | undefined} */
  #order;
  /** @type {Map<string, number[]> | undefined} */
  #cells;
  /** @type {Map<number, number[]> | undefined} */
  #waiting;

  /**
   * @param {Pass} pass
   * @param {AxisName} axisName
   */
  constructor(pass, axisName) {
    const { events, rankNames, portals } = pass;
    this.pass = pass;
    this.events = events;
    this.axis = pass.axes[axisName] ?? pass.axes.clock;
    const { tasks, gaps } = this.axis;
    const rows = grouped(tasks, (task) => [events.rank[task]]);
    const gapRows = grouped(gaps.rank.keys(), (gap) => [gaps.rank[gap]]);
    this.rows = rankNames.map((_, rank) => rows.get(rank) ?? []);
    this.gapRows = rankNames.map((_, rank) => gapRows.get(rank) ?? []);
    this.secondStages = new Set(pass.secondStages);
    this.onSecondCopy = new Set(pass.onSecondCopy);
    this.updates = new Set(pass.updates);

    const plumbing = [...events.owner.keys()].filter((event) => events.owner[event] !== event);
    /** Each task's plumbing. */
    this.parts = grouped(plumbing, (event) => [events.owner[event]]);
    /** For each node: when it was made, and when autograd ran it. */
    this.nodeEvents = grouped(plumbing, (event) => [events.node[event]]);
    /** The events of each portal. */
    this.portals = grouped(plumbing, (event) => [portals[event]?.portal ?? null]);
  }

  /** @param {number} event */
  isTask(event) {
    return this.events.letter[event] !== " ";
  }

  /** @param {number} task */
  rank(task) {
    return /** @type {number} */ (this.events.rank[task]);
  }

  /** @param {number} task */
  stage(task) {
    return /** @type {number} */ (this.events.stage[task]);
  }

  /**
   * The number of a stage, a rank or a micro-batch as the reader sees it: from 0, or from 1.
   * @param {number | null} index
   */
  shown(index) {
    return index === null ? "" : String(index + this.pass.numberFrom);
  }

  /**
   * What the reader calls a task: "F5". An update belongs to no one micro-batch.
   * @param {number} task
   */
  label(task) {
    const { letter, microbatch } = this.events;
    return letter[task] + (this.updates.has(task) ? "" : this.shown(microbatch[task]));
  }

  /**
   * What Python and the drawings call a task, always counting from 0: "2F5".
   * @param {number} task
   */
  action(task) {
    const { stage, letter, microbatch } = this.events;
    return `${stage[task]}${letter[task]}${microbatch[task]}`;
  }

  /**
   * The forward action of an event's stage and micro-batch, by which the graph knows them.
   * @param {number} event
   */
  cell(event) {
    return `${this.events.stage[event]}F${this.events.microbatch[event]}`;
  }

  /** Every event, in the order in which the cursor meets them. */
  get order() {
    const { at } = this.axis;
    return (this.#order ??= [...at.keys()].sort((a, b) => at[a] - at[b] || a - b));
  }

  /**
   * The tasks of the stage and micro-batch in an action such as "2F5", by start.
   * @param {string} action
   */
  tasksOfCell(action) {
    this.#cells ??= grouped(this.axis.tasks, (task) => [this.cell(task)]);
    return this.#cells.get(action.replace(/[A-Z]/, "F")) ?? [];
  }

  /** @param {number | null} microbatch */
  tasksOfMicrobatch(microbatch) {
    if (microbatch === null) return [];
    return this.axis.tasks.filter((task) => this.events.microbatch[task] === microbatch);
  }

  /**
   * What a rank is doing at a time: a task, a gap, or null once the run is over.
   * @param {number} rank
   * @param {number} time
   * @returns {Subject | null}
   */
  subjectAt(rank, time) {
    const { start, end, gaps } = this.axis;
    const gap = this.gapRows[rank][lastUpTo(this.gapRows[rank], time, (g) => gaps.start[g])];
    if (time < gaps.end[gap]) return { gap };
    if (time >= this.axis.makespan) return null;
    // Measured tasks of one rank may lie inside each other.
    let position = lastUpTo(this.rows[rank], time, (task) => start[task]);
    while (position >= 0 && end[this.rows[rank][position]] <= time) position--;
    return position < 0 ? null : { event: this.rows[rank][position] };
  }

  /** @type {(task: number) => Span} */
  taskSpan(task) {
    return { rank: this.rank(task), start: this.axis.start[task], end: this.axis.end[task] };
  }

  /** @type {(gap: number) => Span} */
  gapSpan(gap) {
    const { rank, start, end } = this.axis.gaps;
    return { rank: rank[gap], start: start[gap], end: end[gap] };
  }

  /**
   * A subject's rank, start and end. Plumbing has those of its task, if it has one.
   * @param {Subject} subject
   */
  span({ event, gap }) {
    if (gap !== undefined) return this.gapSpan(gap);
    const task = this.events.owner[event];
    return task === null ? null : this.taskSpan(task);
  }

  /**
   * Where the cursor goes to look at a subject.
   * @param {Subject} subject
   */
  timeOf({ event, gap }) {
    return gap === undefined ? this.axis.start[event] : this.axis.gaps.start[gap];
  }

  /**
   * A time in words. Within a clock, that is the clock's number.
   * @param {number} time
   */
  moment(time) {
    const { clocked, unit } = this.axis;
    return formatMoment(clocked || unit === "steps" ? Math.floor(time) : time, unit);
  }

  /**
   * A task and its plumbing, in order.
   * @param {number} task
   */
  eventsOf(task) {
    const { at } = this.axis;
    return [task, ...(this.parts.get(task) ?? [])].sort((a, b) => at[a] - at[b] || a - b);
  }

  /**
   * What held a task up, and the other tasks whose results it needs.
   * @param {number} task
   */
  awaited(task) {
    const { blocker, needs } = this.axis;
    return [...new Set([blocker[task], ...needs[task]])].filter((each) => each !== null);
  }

  /**
   * The tasks that need this one's result, or that it held up.
   * @param {number} task
   */
  unblocks(task) {
    this.#waiting ??= grouped(this.axis.tasks, (later) => this.awaited(later));
    return this.#waiting.get(task) ?? [];
  }

  /**
   * The tasks behind a bubble, each of which waited for the next. The last is its first cause.
   * @param {number} gap
   */
  causesOf(gap) {
    const { cause, earlier } = this.axis.gaps;
    const tasks = [];
    for (let at = /** @type {number | null} */ (gap); at !== null; at = earlier[at]) {
      tasks.push(cause[at]);
    }
    return tasks.filter((task) => task !== null);
  }

  /**
   * How much a rank holds at a time.
   * @param {number} rank
   * @param {number} time
   */
  heldAt(rank, time) {
    const { times, totals } = this.axis.memory[rank];
    return totals[lastUpTo(times, time)] ?? 0;
  }

  /**
   * The latest event of each portal that is in use at a time. Memory changes where a task starts
   * or ends, and so do the portals, unless the reader is stepping `byEvent`.
   * @param {number} time
   * @param {boolean} byEvent
   */
  portalsAt(time, byEvent) {
    const { axis, events, pass } = this;
    /** @param {number} event */
    function happened(event) {
      const task = events.owner[event];
      if (byEvent || task === null) return axis.at[event] <= time;
      return axis[pass.portals[event].edge][task] <= time;
    }
    const latest = [...this.portals.values()].flatMap((own) => own.findLast(happened) ?? []);
    return latest.filter((event) => pass.portals[event].mark);
  }
}
