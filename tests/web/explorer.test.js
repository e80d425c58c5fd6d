import assert from "node:assert/strict";
import { test } from "node:test";
import { keyName } from "../../pipeviz/views/web/dom.js";
import { stepClock, stepEvent, stepRank } from "../../pipeviz/views/web/playback.js";
import { lastUpTo } from "../../pipeviz/views/web/lists.js";
import { State, whenChanged } from "../../pipeviz/views/web/state.js";
import { wrapped } from "../../pipeviz/views/web/timeline_page.js";
import { around, onTasks, zoomedLength } from "../../pipeviz/views/web/window.js";
import { nameOf, sentence, subjectNamed } from "../../pipeviz/views/web/subjects.js";

globalThis.requestAnimationFrame = () => 0;

/** One micro-batch on two stages, at the end of its run: 0F0, 1F0, 1B0 and 0B0. */
function twoStages(numberFrom = 0) {
  const [tasks, start] = [
    [0, 1, 2, 3],
    [0, 1, 2, 4],
  ];
  const gaps = {
    rank: [0, 1, 1],
    start: [1, 0, 4],
    end: [4, 1, 6],
    next: [3, 1, null],
    cause: [2, 0, 3],
    earlier: [null, null, 0],
  };
  const clock = { unit: "clocks", makespan: 6, clocked: true, stops: [0, 1, 2, 3, 4, 5, 6] };
  const pass = {
    index: 0,
    numberFrom,
    rankNames: ["stage 0", "stage 1"],
    portals: {},
    sentences: ["{{x}} B{microbatch} needs {other}, until {other_end}."],
    events: {
      letter: "FFBB",
      rank: [0, 1, 1, 0],
      stage: [0, 1, 1, 0],
      microbatch: [0, 0, 0, 0],
      owner: tasks,
    },
    axes: { clock: { ...clock, tasks, at: start, start, end: [1, 2, 4, 6], gaps } },
  };
  const traits = { time: 6, selection: "", axis: "clock", pass_index: 0 };
  const listeners = {};
  const model = {
    get: (name) => traits[name],
    set: (name, value) => {
      traits[name] = value;
      listeners[`change:${name}`]();
    },
    on: (event, listener) => (listeners[event] = listener),
    save_changes() {},
  };
  return new State(model, { passes: [pass], opensOn: "tasks" }, new AbortController().signal);
}

test("every subject is found again by its name", () => {
  const { run } = twoStages();
  const subjects = [{ event: 2 }, { gap: 0 }, { gap: 2 }];
  const names = ["1B0", "idle before 0B0", "idle at the end of rank 1"];
  assert.deepEqual(
    subjects.map((subject) => nameOf(run, subject)),
    names,
  );
  assert.deepEqual(
    names.map((name) => subjectNamed(run, name)),
    subjects,
  );
  for (const name of ["9F9", "event 4", "idle before 9F9", "idle at the end of rank 0", "F"]) {
    assert.equal(subjectNamed(run, name), null, name);
  }
});

test("a bubble's causes lead back from wait to wait", () => {
  assert.deepEqual(twoStages().run.causesOf(2), [3, 2]);
});

test("labels and sentences count from 1 on request, but names never do", () => {
  const { run } = twoStages(1);
  assert.deepEqual([run.label(2), run.action(2)], ["B1", "1B0"]);
  const pieces = sentence(run, 0, 0, 2).map((piece) => piece.task ?? piece);
  assert.equal(pieces.join(""), "{x} B1 needs 2, until clock 4.");
});

test("stepping on from the end starts over", () => {
  const state = twoStages();
  stepClock(state, 1);
  assert.equal(state.time, 0);
  const met = [0, 1, 2, 3, 4].map(() => {
    stepEvent(state, 1);
    return state.selection;
  });
  assert.deepEqual(met, ["0F0", "1F0", "1B0", "0B0", ""]);
  assert.ok(state.finished);
});

test("a cursor on a clock stands for all of it, but one on an event does not", () => {
  const state = twoStages();
  state.seek(2);
  assert.ok(state.horizon > 2.99 && state.horizon < 3);
  stepRank(state, -1);
  assert.deepEqual([state.selection, state.horizon], ["1B0", 2]);
});

test("a linked slider leaves behind the reader's selection, but not Python's", () => {
  const state = twoStages();
  state.select({ event: 2 });
  state.model.set("time", 3);
  assert.equal(state.selection, "1B0");
  state.model.set("time", 0);
  assert.deepEqual([state.selection, state.model.get("selection")], ["", "1B0"]);
  state.select({ event: 2 });
  assert.equal(state.selection, "1B0");
  state.model.set("selection", "0B0");
  state.model.set("time", 1);
  assert.equal(state.selection, "0B0");
});

test("zooming keeps a time in its place, and stays inside the run", () => {
  const axis = { makespan: 100, clocked: true };
  assert.deepEqual(around(axis, [0, 100], 50, 20), [10, 60]);
  assert.deepEqual(around(axis, [80, 90], 60, 85), [40, 100]);
  assert.equal(zoomedLength(axis, [0, 3], 100), 2);
  assert.equal(zoomedLength(axis, [0, 3], 0), 100);
});

test("a window shows all of some tasks if they fit, and else the nearest", () => {
  const axis = { makespan: 100, start: [10, 40], end: [12, 42] };
  assert.deepEqual(onTasks(axis, [0, 1], 40, 99), [6, 46]);
  assert.deepEqual(onTasks(axis, [0, 1], 10, 99), [36, 46]);
  assert.deepEqual(onTasks(axis, [0, 1], 10, 0), [6, 16]);
});

test("wrapped text loses no letter", () => {
  const lines = wrapped("a bb  ccccccc d", 4, (words) => words.length);
  assert.deepEqual(lines, ["a bb", "cccc", "ccc", "d"]);
});

test("lastUpTo finds the last of equal keys", () => {
  assert.deepEqual(
    [0, 1, 2, 9].map((value) => lastUpTo([1, 1, 3], value)),
    [-1, 1, 1, 2],
  );
});

test("whenChanged skips a repeated call", () => {
  const seen = [];
  const note = whenChanged((value) => seen.push(value));
  for (const value of [1, 1, 2, 1]) note(value);
  assert.deepEqual(seen, [1, 2, 1]);
});

test("a capital is the same key", () => {
  assert.deepEqual([{ key: "C" }, { key: "ArrowUp" }].map(keyName), ["c", "ArrowUp"]);
});
