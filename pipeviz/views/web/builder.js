// Draws the board that Python sends, and sends clicks back. It knows no rule of the game.

import { button, fill, group, h, setPressed, widgetRoot } from "./dom.js";

const colours = (role) => `--fill:var(--pv-${role});--text:var(--pv-on_${role});`;
const percent = (clock, board) => `${(100 * clock) / board.clocks}%`;

function taskBox(task, board, extraClass = "") {
  const place = `left:${percent(task.start, board)};width:${percent(task.length, board)};`;
  const title = `${task.action}: clock ${task.start} to ${task.start + task.length}`;
  const attributes = { style: colours(task.role) + place, title, "data-task": task.action };
  return h(`div.pv-builder-task${extraClass}`, attributes, h("span", {}, task.label));
}

function ruler(board) {
  const step = [1, 2, 5, 10, 20, 50].find((size) => board.clocks / size <= 26) ?? 100;
  const ticks = Array.from({ length: Math.floor(board.clocks / step) + 1 }, (_, n) => n * step);
  const tick = (clock) => h("span", { style: `left:${percent(clock, board)}` }, String(clock));
  return [
    h("div.pv-muted", {}, "clock"),
    h("div.pv-builder-ruler.pv-muted", {}, ticks.map(tick)),
    h("div.pv-muted", {}, "in flight"),
  ];
}

function lane(rank, number, board) {
  const full = rank.in_flight === board.cap;
  return [
    h("b", {}, `rank ${number}`),
    h(
      "div.pv-builder-lane",
      { style: `background-size:${percent(1, board)} 100%` },
      rank.tasks.map((task) => taskBox(task, board)),
    ),
    h(
      full ? "div.pv-builder-full" : "div",
      {},
      board.cap ? `${rank.in_flight} of ${board.cap}` : String(rank.in_flight),
    ),
  ];
}

function scoreTable(board) {
  const longest = Math.max(...board.scores.map((score) => score.clocks));
  const columns = ["schedule", "", "clocks", "bubble", "peak in flight"];
  const heading = (text) => h("th", { scope: "col" }, text);
  const row = (score) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, score.name),
      h("td", {}, h("div.pv-builder-bar", { style: `width:${(100 * score.clocks) / longest}%` })),
      h("td", {}, String(score.clocks)),
      h("td", {}, score.idle),
      h("td", {}, score.over && h("span.pv-builder-full", {}, "over the cap: "), `${score.peak}`),
    );
  return h(
    "table.pv-builder-scores",
    {},
    h("thead", {}, h("tr", {}, columns.map(heading))),
    h("tbody", {}, board.scores.map(row)),
  );
}

export function render({ model, el }) {
  const send = (command, value) => model.send({ command, value });
  const board = () => model.get("_board");

  const size = h("span.pv-muted");
  const progress = h("span.pv-muted.pv-end");
  const undo = button("undo", "Take back the last move (U)", () => send("undo"));
  const hint = button("hint", "Show a good next move (H)", () => send("hint"));
  const restart = button("start again", "Take back every move", () => send("restart"));
  const whole = button("B", "Do each backward in one piece", () => send("split", false));
  const split = button("I + W", "Split it: input gradient, then weight gradient", () =>
    send("split", true),
  );
  const cap = h("select", { onchange: () => send("cap", Number(cap.value) || null) });
  const lanes = h("div.pv-builder-grid");
  const choices = h("div.pv-builder-choices");
  const message = h("div.pv-builder-message", { role: "status" });
  const scores = h("div");
  const footnote = h("div.pv-muted");

  const root = fill(
    widgetRoot("pv-builder", "Schedule builder"),
    h("div.pv-row", {}, h("span.pv-title", {}, "Build a schedule"), size, progress),
    h(
      "div.pv-card",
      {},
      h(
        "div.pv-row",
        {},
        [undo, hint, restart],
        h("span.pv-end", {}, "backward"),
        group("backward", whole, split),
        h("label.pv-row", {}, "memory cap", cap),
      ),
      [lanes, message, choices],
    ),
    h("div.pv-card", {}, scores, footnote),
  );

  /** Outline where a ready action would land; with no action, where the hinted one would. */
  function preview(choice) {
    choice ??= board()
      .stages.flat(2)
      .find(({ action }) => action === board().hinted);
    lanes.querySelector(".pv-builder-ghost")?.remove();
    if (choice?.state !== "ready") return;
    const ghost = taskBox(choice, board(), ".pv-builder-ghost");
    lanes.querySelectorAll(".pv-builder-lane")[choice.rank].append(ghost);
  }

  // Buttons outlive a redraw, so that focus stays put and a quick second click is not lost.
  const buttons = new Map();

  function choiceButton(choice) {
    const { action } = choice;
    if (!buttons.has(action)) {
      const attributes = { type: "button", "data-action": action, "aria-label": action };
      buttons.set(action, h("button.pv-builder-choice", attributes, choice.label));
    }
    const element = buttons.get(action);
    element.onclick = () => send("place", action);
    element.onpointerenter = element.onfocus = () => preview(choice);
    element.onpointerleave = element.onblur = () => preview();
    element.style.cssText = colours(choice.role);
    element.title = choice.why ?? `Place ${action} at clock ${choice.start}`;
    element.dataset.state = choice.state;
    element.classList.toggle("pv-builder-hinted", action === board().hinted);
    return element;
  }

  function drawChoices() {
    const rows = board().stages.map((kinds) => kinds.map((kind) => kind.map(choiceButton)));
    const shown = [...choices.querySelectorAll("button")];
    const wanted = rows.flat(2);
    if (shown.length === wanted.length && shown.every((one, n) => one === wanted[n])) return;
    const shared = board().stages.length > board().ranks.length;
    const home = (stage) => `on rank ${board().stages[stage][0][0].rank}`;
    const row = (kinds, stage) => [
      h("div", {}, h("b", {}, `stage ${stage}`), shared && h("div.pv-muted", {}, home(stage))),
      h("div.pv-builder-kinds", {}, kinds.map((kind) => h("span", {}, kind))),
    ];
    fill(choices, rows.map(row));
  }

  function draw() {
    const now = board();
    fill(size, now.size);
    fill(progress, now.progress);
    fill(message, now.message);
    fill(footnote, now.footnote);
    fill(scores, scoreTable(now));
    fill(lanes, ruler(now), now.ranks.map((rank, number) => lane(rank, number, now)));
    fill(cap, [null, ...now.caps].map((n) => h("option", { value: n ?? "" }, String(n ?? "none"))));
    cap.value = now.cap ?? "";
    message.dataset.tone = now.refused ? "refused" : now.finished ? "finished" : "";
    // A disabled button drops the keyboard's focus, which should stay in the widget.
    const focused = document.activeElement;
    undo.disabled = restart.disabled = now.ranks.every((rank) => rank.tasks.length === 0);
    hint.disabled = now.finished;
    if (focused?.disabled && root.contains(focused)) root.focus({ preventScroll: true });
    setPressed(whole, !now.split);
    setPressed(split, now.split);
    drawChoices();
    preview();
    root.dataset.turn = now.turn;
  }

  root.addEventListener("keydown", (event) => {
    const chord = event.ctrlKey || event.metaKey;
    const command = (chord ? { z: "undo" } : { u: "undo", h: "hint" })[event.key];
    if (!command || event.target === cap) return;
    event.preventDefault();
    event.stopPropagation(); // or the notebook would undo something too
    send(command);
  });
  model.on("change:_board", draw);
  draw();
  el.append(root);
  return () => model.off("change:_board", draw);
}
