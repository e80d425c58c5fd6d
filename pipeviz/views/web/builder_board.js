// Draws a draft: the lanes under their ruler, and the table of scores.

/** @import { Action, Score } from "./builder_data.js" */
/** @import { Draft } from "./builder_draft.js" */
import { fill, h } from "./dom.js";
import { formatMoment, formatTime, secondsScale, ticks } from "./format.js";

/** @param {Action} action */
export const colours = ({ role }) => `--fill:var(--pv-${role});--text:var(--pv-on_${role});`;

/** The ranks' rows on a time axis. */
export class Lanes {
  element = h("div.pv-builder-grid");
  #ruler = h("div.pv-builder-ruler.pv-muted");
  #end = 1;

  /** @param {Draft} draft */
  draw(draft) {
    const { actions, rivals, set, unit } = draft.rules;
    const ready = actions.filter((action) => draft.isReady(action));
    // The axis stands still while the draft is no longer than its rivals, and any preview fits.
    const ends = ready.map((action) => draft.startOf(action) + action.length);
    const scores = rivals.map(({ makespan }) => makespan);
    this.#end = Math.max(draft.makespan, set?.par ?? 0, ...ends, ...scores) || 1;
    const [factor, name] = unit === "clocks" ? [1, "clock"] : secondsScale(this.#end);
    const par = set && h("div.pv-builder-par", { style: `left:${this.#percent(set.par)}` });
    const rows = draft.rows.map((row, rank) => {
      const held = draft.inFlight[rank];
      const tasks = row.map(({ action, start }) => this.#box(action, start, unit));
      return [
        h("b", {}, `rank ${rank}`),
        h("div.pv-builder-lane", {}, tasks, par ? par.cloneNode() : null),
        h(held === draft.cap ? "div.pv-builder-full" : "div", {}, held, [
          draft.cap !== null && ` of ${draft.cap}`,
        ]),
      ];
    });
    const heading = (/** @type {string} */ text) => h("div.pv-muted", {}, text);
    fill(this.element, heading(name), this.#ruler, heading("in flight"), rows);

    const whole = unit === "clocks" && this.#end >= 3;
    const numbers = ticks([0, this.#end * factor], this.#ruler.clientWidth, 12, whole);
    const lefts = numbers.map(([value]) => this.#percent(value / factor));
    const labels = numbers.map(([, label], n) => h("span", { style: `left:${lefts[n]}` }, label));
    fill(this.#ruler, labels);
    this.element.style.setProperty("--step", lefts[1] ?? "100%");
  }

  /**
   * Outline where an action would land, if it is ready.
   * @param {Draft} draft
   * @param {Action | undefined} action
   */
  preview(draft, action) {
    this.element.querySelector(".pv-builder-ghost")?.remove();
    if (!action || !draft.isReady(action)) return;
    const ghost = this.#box(action, draft.startOf(action), draft.rules.unit);
    ghost.classList.add("pv-builder-ghost");
    this.element.querySelectorAll(".pv-builder-lane")[action.rank].append(ghost);
  }

  /** @param {number} time */
  #percent(time) {
    return `${(100 * time) / this.#end}%`;
  }

  /**
   * @param {Action} action
   * @param {number} start
   * @param {"clocks" | "seconds"} unit
   */
  #box(action, start, unit) {
    const { name, label, length } = action;
    const style = `${colours(action)}left:${this.#percent(start)};width:${this.#percent(length)}`;
    const title = `${name}: ${formatTime(length, unit)} from ${formatMoment(start, unit)}`;
    const attributes = { style, title, "data-task": name, "data-start": start };
    return h("div.pv-builder-task", attributes, h("span", {}, label));
  }
}

/**
 * The draft's figures above those of the named schedules.
 * @param {Draft} draft
 */
export function scoreTable(draft) {
  const { rivals, ranks, set, unit } = draft.rules;
  const { makespan, cap } = draft;
  const busy = [...draft.placed.values()].reduce((sum, { action }) => sum + action.length, 0);
  const idle = makespan ? Math.max(0, 1 - busy / (ranks * makespan)) : 0;
  /** @type {Score[]} */
  const scores = [
    { name: "Yours", makespan, idle: draft.finished ? idle : null, peak: Math.max(...draft.peaks) },
    ...(set ? [{ name: "Par", makespan: set.par, idle: null, peak: null }] : []),
    ...rivals,
  ];
  const longest = Math.max(...scores.map((score) => score.makespan)) || 1;
  const columns = ["schedule", "", unit === "clocks" ? unit : "time", "bubble", "peak in flight"];
  const row = (/** @type {Score} */ score) => {
    const over = cap !== null && (score.peak ?? 0) > cap;
    return h(
      "tr",
      {},
      h("th", { scope: "row" }, score.name),
      h("td", {}, h("div.pv-builder-bar", { style: `width:${(100 * score.makespan) / longest}%` })),
      h("td", {}, formatTime(score.makespan, unit).replace(/ clocks?$/, "")),
      h("td", {}, score.idle !== null && `${(100 * score.idle).toFixed(1)}%`),
      h("td", {}, over && h("span.pv-builder-full", {}, "over the cap: "), score.peak),
    );
  };
  const headings = columns.map((text) => h(text ? "th" : "td", {}, text));
  return h(
    "table.pv-builder-scores",
    {},
    h("thead", {}, h("tr", {}, headings)),
    h("tbody", {}, scores.map(row)),
  );
}
