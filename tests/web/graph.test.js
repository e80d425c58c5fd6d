import assert from "node:assert/strict";
import { test } from "node:test";
import { Gradient, numbersIn } from "../../pipeviz/views/web/gradient.js";
import { ModulePath } from "../../pipeviz/views/web/module_path.js";

// Node 2 uses the input 0 and the weight 1. Task 10 is its I, and task 11 its W.
const visits = { node: [2, 0, 2, 1], task: [10, 10, 11, 11], skipped: [[1], [], [0], []] };
const axis = { made: [1, 1, 2], visited: [3, 4, 5, 6] };
const split = (failed = null, counts = () => true) =>
  new Gradient({ ...visits, failed }, axis, counts);
const at = (horizon, task) => ({ horizon, isCurrent: (visit) => visits.task[visit] === task });
const TIMES = [0, 2, 3, 4, 5, 6];

test("a box is made, and then done node by node", () => {
  const phases = TIMES.map((time) => split().ofBox([0, 1, 2], at(time)).phase);
  assert.deepEqual(phases, ["future", "", "partly", "partly", "partly", "passed"]);
  assert.equal(split().ofBox([0, 1, 2], at(4)).share, 2 / 3);
  assert.equal(split().ofBox([0], at(6, 11)).current, undefined);
  assert.equal(split().ofBox([2], at(6, 11)).current, 2);
});

test("an edge to a weight waits for W", () => {
  const phases = (ends) => TIMES.map((time) => split().ofLine(ends, at(time)));
  assert.deepEqual(phases([0, 2]), ["future", "", "flowing", "passed", "passed", "passed"]);
  assert.deepEqual(phases([1, 2]), ["future", "", "", "", "flowing", "passed"]);
});

test("neither a failed visit nor another task's counts as done", () => {
  assert.equal(split(3).ofBox([1], at(9)).phase, "");
  assert.deepEqual(
    [5, 6].map((time) => split(3).hasFailed([1], at(time))),
    [false, true],
  );
  assert.equal(split(null, (task) => task === 10).ofBox([1], at(9)).phase, "");
});

test("lists of nodes have ranges", () => {
  assert.deepEqual([numbersIn("3 7-9"), numbersIn(undefined)], [[3, 7, 8, 9], []]);
});

// Two blocks of ten places, each with a part of four.
const blocks = [
  { name: "block 0", page: 1, offset: 1, size: 10 },
  { name: "block 1", page: 1, offset: 11, size: 10 },
];
const part = { name: "part", page: 2, offset: 3, size: 4 };
const pages = [{ opens: [blocks] }, { opens: [[part]] }, { opens: [] }];
const names = (path) => path.steps.map(({ module }) => module.name);

test("a box opens at the copy that holds the current node", () => {
  const path = new ModulePath(pages, 0);
  path.open(blocks, 15);
  assert.deepEqual([names(path), path.start, path.page], [["block 1"], 11, pages[1]]);
});

test("the path follows a node at its depth, or all the way down", () => {
  const path = new ModulePath(pages, 0);
  path.open(blocks, -1);
  path.follow(15);
  assert.deepEqual(names(path), ["block 1"]);
  path.follow(5, Infinity);
  assert.deepEqual([names(path), path.start], [["block 0", "part"], 4]);
  path.choose(0, 1);
  assert.deepEqual([names(path), path.start], [["block 1", "part"], 14]);
  path.follow(0);
  assert.deepEqual(names(path), []);
});
