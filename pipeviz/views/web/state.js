// The one cursor and the one selection that all views share, kept in step with the widget's traits.

/** @import { Subject } from "./run.js" */
/** @import { AxisName, Scene } from "./scene.js" */
/** @import { Model } from "./widget.js" */
import { lastUpTo } from "./lists.js";
import { Run } from "./run.js";
import { around, onTasks, shifted, zoomedLength } from "./window.js";
import { nameOf, subjectNamed } from "./subjects.js";

/** @typedef {{ time: number, selection: string, axis: AxisName, pass_index: number }} Traits */
/** @typedef {Pick<State, "follow" | "critical" | "playing" | "speed" | "view">} Settings */

const TRAITS = /** @type {const} */ (["time", "selection", "axis", "pass_index"]);
export const ZOOM_STEP = 2;

export class State {
  /** @type {number | null} a micro-batch */
  follow = null;
  critical = false;
  /** @type {symbol | false} each press of play has its own symbol */
  playing = false;
  speed = 1;
  /** @type {number | null} the latest selected, whose operators the "ops" view shows */
  lastTask = null;
  /** @type {Map<string, boolean>} the modules opened or closed in the "source" view, by name */
  opened = new Map();

  time = 0;
  selection = "";
  /** @type {Subject | null} what `selection` names */
  subject = null;

  /** @type {(() => void)[]} */
  #listeners = [];
  #writing = false;
  #redrawIsDue = false;
  /** The reader's own latest selection, as against one that Python made. */
  #selectedHere = "";
  /** A selection that the trait still holds, though the cursor has moved away from it. */
  #leftBehind = "";

  /**
   * @param {Model<Traits>} model
   * @param {Scene} scene
   * @param {AbortSignal} signal aborts when the widget leaves the page
   */
  constructor(model, scene, signal) {
    this.model = model;
    this.scene = scene;
    this.signal = signal;
    this.view = scene.opensOn;
    this.axisName = model.get("axis");
    this.run = new Run(this.#pass, this.axisName);
    this.window = this.#whole;
    const listener = () => !this.#writing && this.#hearFromPython();
    for (const event of TRAITS.map((trait) => `change:${trait}`)) {
      model.on(event, listener);
      signal.addEventListener("abort", () => model.off(event, listener));
    }
    this.#read();
  }

  /**
   * Call `listener` before the next frame whenever anything has changed.
   * @param {() => void} listener
   */
  subscribe(listener) {
    this.#listeners.push(listener);
  }

  /**
   * Change traits, or the settings that only this view of the widget has.
   * @param {Partial<Traits & Settings>} changes
   */
  set(changes) {
    const { time, selection, axis, pass_index, ...settings } = changes;
    Object.assign(this, settings);
    if (selection !== undefined) [this.#selectedHere, this.#leftBehind] = [selection, ""];
    this.#writing = true;
    for (const trait of TRAITS) {
      if (changes[trait] !== undefined) this.model.set(trait, changes[trait]);
    }
    this.#writing = false;
    if (TRAITS.some((trait) => trait in changes)) this.model.save_changes();
    this.#read();
    if (settings.follow != null) this.#showFollowed(this.window[1] - this.window[0]);
  }

  /**
   * Move the cursor. The selection stays behind, so the explanation is that of the new time.
   * @param {number} time
   */
  seek(time) {
    this.set({ time, selection: "", playing: false });
  }

  /**
   * A linked slider leaves the reader's selection behind, as the explorer's own does. The trait
   * stays as it is, because writing it could undo a selection that Python has just sent.
   */
  #hearFromPython() {
    const { run, subject, time } = this;
    this.#read();
    const stale = subject && subject === this.subject && this.selection === this.#selectedHere;
    const span = subject && run.span(subject);
    const near = span && span.start <= this.time && this.time <= span.end;
    if (stale && !near && this.time !== time) {
      this.#leftBehind = this.selection;
      this.#read();
    }
  }

  get #pass() {
    const { passes } = this.scene;
    const wanted = this.model.get("pass_index");
    return passes.find(({ index }) => index === wanted) ?? passes[passes.length - 1];
  }

  /** @returns {import("./window.js").Window} */
  get #whole() {
    return [0, this.run.axis.makespan || 1];
  }

  #read() {
    const [pass, axis, named] = [this.#pass, this.model.get("axis"), this.model.get("selection")];
    if (named !== this.#leftBehind) this.#leftBehind = "";
    const selection = this.#leftBehind ? "" : named;
    const newRun = pass !== this.run.pass || axis !== this.axisName;
    if (pass !== this.run.pass) [this.lastTask, this.follow] = [null, null];
    if (newRun) {
      [this.run, this.axisName] = [new Run(pass, axis), axis];
      this.window = this.#whole;
    }
    if (newRun || selection !== this.selection) {
      [this.selection, this.subject] = [selection, subjectNamed(this.run, selection)];
      this.lastTask = this.task ?? this.lastTask;
    }
    const before = this.time;
    this.time = Math.min(Math.max(this.model.get("time"), 0), this.run.axis.makespan);
    const [from, to] = this.window;
    if (this.time !== before && (this.time < from || this.time > to)) {
      this.window = shifted(this.run.axis, this.time - (to - from) / 4, to - from);
    }
    if (!this.#redrawIsDue) requestAnimationFrame(() => this.notify());
    this.#redrawIsDue = true;
  }

  notify() {
    this.#redrawIsDue = false;
    if (!this.signal.aborted) for (const listener of this.#listeners) listener();
  }

  /** The selected task, or the one that the selected plumbing belongs to; else null. */
  get task() {
    const event = this.subject?.event;
    return event === undefined ? null : this.run.events.owner[event];
  }

  /** The selected event, if the cursor is exactly on it; else null. */
  get event() {
    const event = this.subject?.event;
    return event !== undefined && this.run.axis.at[event] === this.time ? event : null;
  }

  /** At the end of the run, views show all of it. */
  get finished() {
    return this.time >= this.run.axis.makespan && this.event === null;
  }

  /** What has happened by now. A cursor on a clock's start stands for that whole clock. */
  get horizon() {
    const wholeClock = this.run.axis.clocked && Number.isInteger(this.time) && this.event === null;
    return wholeClock ? this.time + 1 - 1e-9 : this.time;
  }

  /** The latest event of each portal that is in use now. */
  get portals() {
    return this.finished ? [] : this.run.portalsAt(this.time, this.event !== null);
  }

  /** Follow the selected task's micro-batch, or stop following. */
  toggleFollow() {
    const microbatch = this.task === null ? null : this.run.events.microbatch[this.task];
    this.set({ follow: this.follow === microbatch ? null : microbatch });
  }

  /**
   * Select a subject and bring the cursor to it, or select nothing.
   * @param {Subject | null} subject
   */
  select(subject) {
    if (!subject) return this.set({ selection: "" });
    const [selection, time] = [nameOf(this.run, subject), this.run.timeOf(subject)];
    this.set({ selection, time, playing: false });
  }

  /**
   * Change axis, and keep the cursor with the same task.
   * @param {AxisName} axis
   */
  switchAxis(axis) {
    const { axes } = this.run.pass;
    const [from, to] = [this.run.axis, axes[axis] ?? axes.clock];
    const event = this.subject?.event;
    const latest = from.tasks[lastUpTo(from.tasks, this.time, (task) => from.start[task])];
    let time = to.start[latest] ?? 0;
    if (this.finished) time = to.makespan;
    else if (event !== undefined && this.time === from.start[event]) time = to.start[event];
    else if (this.event !== null) time = to.at[this.event];
    this.set({ axis, time, playing: false });
    if (!this.subject) this.select(null); // a bubble may not exist on the new axis
  }

  /** @param {number} index */
  switchPass(index) {
    const { axes } = this.scene.passes.find((pass) => pass.index === index) ?? this.run.pass;
    const time = (axes[this.axisName] ?? axes.clock).makespan;
    this.set({ pass_index: index, time, selection: "", playing: false });
  }

  /**
   * Magnify the timeline. The time under a `pointer` keeps its place. Without one, what stays in
   * view is the followed micro-batch, or else the selection, or else the cursor.
   * @param {number} factor
   * @param {number} [pointer]
   */
  zoom(factor, pointer) {
    const { run, subject } = this;
    const length = zoomedLength(run.axis, this.window, factor);
    if (pointer !== undefined || !this.#showFollowed(length)) {
      const kept = pointer ?? (subject ? run.timeOf(subject) : this.time);
      this.window = around(run.axis, this.window, length, kept);
    }
    this.set({});
  }

  /**
   * Put a window of this length on the followed micro-batch, and say whether there is one.
   * @param {number} length
   */
  #showFollowed(length) {
    const tasks = this.run.tasksOfMicrobatch(this.follow);
    const near = this.finished ? (this.window[0] + this.window[1]) / 2 : this.time;
    if (tasks.length) this.window = onTasks(this.run.axis, tasks, length, near);
    return tasks.length > 0;
  }

  /** @param {number} by */
  pan(by) {
    const [from, to] = this.window;
    this.window = shifted(this.run.axis, from + by, to - from);
    this.set({});
  }

  get zoomed() {
    return this.window[1] - this.window[0] < this.run.axis.makespan * (1 - 1e-9);
  }
}

/**
 * Wrap `action` so that it runs only when one of its arguments differs from the last call's.
 * Arguments beyond those that `action` takes only decide whether it runs.
 * @template {unknown[]} Keys
 * @param {(...keys: Keys) => unknown} action
 * @returns {(...keys: [...Keys, ...unknown[]]) => void}
 */
export function whenChanged(action) {
  /** @type {unknown[] | null} */
  let last = null;
  return (...keys) => {
    if (last?.every((key, index) => key === keys[index])) return;
    last = keys;
    Reflect.apply(action, null, keys);
  };
}
