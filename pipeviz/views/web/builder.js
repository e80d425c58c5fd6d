// The builder. The page plays the whole game by itself, and tells Python if there is one to tell.

/** @import { Action, Game, Rules, Traits } from "./builder_data.js" */
/** @import { Host } from "./widget.js" */
import { Lanes, scoreTable } from "./builder_board.js";
import { Choices } from "./builder_choices.js";
import { Draft } from "./builder_draft.js";
import { findHint } from "./builder_hints.js";
import { gameAsText, gameInUrl, keep, movesIn, RESTART, storedGame } from "./builder_storage.js";
import { commentary, compared, hintInWords, whyNot } from "./builder_words.js";
import {
  button,
  download,
  fill,
  group,
  h,
  keyName,
  onResize,
  setPressed,
  widgetRoot,
} from "./dom.js";

/** @type {Record<string, [across: number, down: number] | undefined>} */
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEYS = "Keys: arrows choose a ready action, Enter places it, U undoes";

/**
 * The nearest game that keeps the rules, and its board. A link may have been cut or edited.
 * @param {Rules} rules
 * @param {Game} game
 * @returns {[Game, Draft]}
 */
function withinRules(rules, game) {
  const { set, rank_of_stage, ranks, actions } = rules;
  const moves = movesIn(game.log);
  const halves = actions.filter(({ kind }) => kind === "I").map(({ name }) => name);
  const allowed = moves.filter((name) => set?.split !== false || !halves.includes(name));
  const draft = new Draft(rules, set ? set.cap : null, allowed);
  // Undoing "start again" may bring back moves that were made under a higher cap.
  const least = Math.max(rank_of_stage.length / ranks, ...draft.peaks);
  if (!set && game.cap) draft.cap = Math.max(game.cap, least);
  const log = [...game.log.slice(0, game.log.length - moves.length), ...draft.moves];
  return [{ ...game, log, cap: draft.cap, split: game.split && set?.split !== false }, draft];
}

/**
 * Grey a button out. A `disabled` one would drop the keyboard's focus.
 * @param {Element} control
 * @param {boolean} enabled
 */
const setEnabled = (control, enabled) => control.setAttribute("aria-disabled", String(!enabled));

/** @param {Host<Traits>} host */
export function render({ model, el }) {
  const rules = model.get("_rules");
  const place = () => model.get("_place");
  const hasHints = rules.ways.length > 0;
  const linked = gameInUrl(place());
  let [game, draft] = withinRules(rules, model.get("_game"));
  /** @type {Action | undefined} */
  let hinted;

  const lanes = new Lanes();
  const choices = new Choices(rules, choose, (action) => lanes.preview(draft, action ?? hinted));
  const undoButton = button("undo", "Take back the last move (U)", undo);
  const hintButton = button("hint", "Show a good next move (H)", () => hint(true));
  const restartButton = button("start again", "Clear the board; undo brings it back", restart);
  const csvButton = button("download CSV", "Save the finished schedule as a file", downloadCsv);
  const whole = button("B", "Do each backward in one piece", () => play({ split: false }));
  const split = button("I + W", "Split it: input gradient, then weight gradient", () =>
    play({ split: true }),
  );
  const cap = h("select", { onchange: () => chooseCap(Number(cap.value) || null) });
  const progress = h("span.pv-muted.pv-end");
  const message = h("div.pv-builder-message", { role: "status" });
  const scores = h("div.pv-builder-table");
  const settings = h("div.pv-row.pv-end.pv-builder-settings", {}, [
    rules.set?.split !== false && h("span.pv-row", {}, "backward", group("backward", whole, split)),
    !rules.set && h("label.pv-row", {}, "memory cap", cap),
  ]);
  const root = fill(
    widgetRoot("pv-builder", "Schedule builder"),
    h("div.pv-row", {}, [
      h("span.pv-title", {}, "Build a schedule"),
      h("span.pv-muted", {}, rules.size),
      progress,
    ]),
    h("div.pv-card", {}, [
      h("div.pv-row", {}, undoButton, hasHints && hintButton, restartButton, csvButton, settings),
      [lanes.element, message, choices.element],
      h("div.pv-builder-keys.pv-muted", {}, KEYS, hasHints ? ", H hints." : "."),
    ]),
    h("div.pv-card", {}, scores, h("div.pv-muted", {}, rules.footnote)),
  );

  /**
   * @param {string} text
   * @param {"" | "refused" | "finished"} tone
   */
  function say(text, tone = "") {
    fill(message, text).dataset.tone = tone;
  }

  function draw() {
    const held = rules.rank_of_stage.length / rules.ranks;
    const caps = Array.from({ length: held * (rules.microbatches - 1) + 1 }, (_, n) => held + n);
    const offered = [...new Set([null, ...caps, game.cap])];
    fill(cap, ...offered.map((n) => h("option", { value: n ?? "" }, n ?? "none")));
    cap.value = String(game.cap ?? "");
    fill(progress, `${draft.placed.size} placed, ${draft.toDo(game.split).length} to go`);
    fill(scores, scoreTable(draft));
    setEnabled(undoButton, game.log.length > 0);
    setEnabled(restartButton, draft.placed.size > 0);
    setEnabled(hintButton, !draft.finished);
    setEnabled(csvButton, draft.finished);
    setPressed(whole, !game.split);
    setPressed(split, game.split);
    lanes.draw(draft);
    lanes.preview(draft, hinted);
    choices.draw(draft, game.split, hinted);
  }

  /** @param {Game} next */
  function show(next) {
    [game, draft] = withinRules(rules, next);
    hinted = undefined;
    draw();
    const solved =
      draft.finished && compared(draft.makespan, rules.set?.par ?? Number.MAX_VALUE) <= 0;
    root.toggleAttribute("data-solved", solved);
    if (game.log.length < next.log.length) {
      say("Some of the saved moves do not fit this puzzle, and were left out.", "refused");
    } else if (game.log.at(-1) === RESTART) say("The board is clear. Undo brings your moves back.");
    else say(commentary(draft, place()), solved ? "finished" : "");
  }

  function tellPython() {
    model.set("_game", game);
    model.set("_hinted", false);
    model.save_changes();
  }

  /** @param {Partial<Game>} change what the player did */
  function play(change) {
    show({ ...game, ...change, at: Math.max(Date.now(), game.at + 1) });
    keep(place(), game);
    tellPython();
  }

  /** @param {Action} action */
  function choose(action) {
    const reason = whyNot(draft, action);
    if (reason) say(reason, "refused");
    else play({ log: [...game.log, action.name] });
  }

  /** @param {number | null} chosen */
  function chooseCap(chosen) {
    const peak = Math.max(...draft.peaks);
    if (chosen === null || chosen >= peak) return play({ cap: chosen });
    draw();
    const reason = `a rank has had ${peak} in flight already`;
    say(`A cap of ${chosen} is too low: ${reason}. Undo first.`, "refused");
  }

  function undo() {
    if (game.log.length) play({ log: game.log.slice(0, -1) });
  }

  function restart() {
    if (draft.placed.size) play({ log: [...game.log, RESTART] });
  }

  /** @param {boolean} byPlayer who can then press Enter to follow it */
  function hint(byPlayer) {
    if (draft.finished || !hasHints) return;
    const found = findHint(draft, game.split);
    hinted = found?.action;
    draw();
    say(hintInWords(draft, found), found ? "" : "refused");
    if (hinted && byPlayer) choices.focus(hinted);
  }

  function downloadCsv() {
    if (!draft.finished) return say("Place every action first. Then it is a schedule.", "refused");
    const lines = draft.rows.map((row) => `${row.map(({ action }) => action.name).join(",")}\r\n`);
    download(`${place().file}.csv`, lines.join(""));
  }

  /** Take up the moves that were made while this copy, or Python, was not there to see them. */
  function catchUp() {
    const stored = linked ? null : storedGame(place());
    if (!stored || stored.at <= game.at) return;
    show(stored);
    tellPython();
  }

  function followPython() {
    const told = model.get("_game");
    if (told.at !== game.at || gameAsText(told) !== gameAsText(game)) show(told);
    if (model.get("_hinted")) hint(false);
  }

  root.addEventListener("keydown", (event) => {
    if (event.target === cap || event.altKey) return;
    const key = keyName(event);
    const chord = event.ctrlKey || event.metaKey;
    const arrow = chord ? undefined : ARROWS[key];
    if (arrow) choices.move(...arrow, event.shiftKey);
    else if (chord ? key === "z" && !event.shiftKey : key === "u") undo();
    else if (key === "h" && !chord) hint(true);
    else return;
    event.preventDefault();
    event.stopPropagation(); // or the notebook would undo something too
  });

  const closing = new AbortController();
  const onShown = () => {
    catchUp();
    lanes.draw(draft);
    lanes.preview(draft, hinted);
  };
  const onLink = () => show(gameInUrl(place()) ?? game);
  el.append(root);
  show(linked ?? game);
  if (model.get("_hinted")) hint(false);
  catchUp();
  onResize(root, onShown, closing.signal);
  if (place().in_url) addEventListener("hashchange", onLink, { signal: closing.signal });
  model.on("change:_game change:_hinted", followPython);
  model.on("change:_place", catchUp);
  return () => {
    closing.abort();
    model.off("change:_game change:_hinted", followPython);
    model.off("change:_place", catchUp);
  };
}
