// test_contract.py holds the other numbers to Python's.

import assert from "node:assert/strict";
import { test } from "node:test";
import { formatMoment, ticks } from "../../pipeviz/views/web/format.js";

test("a run without tasks counts steps", () => {
  assert.equal(formatMoment(3, "steps"), "step 3");
});

test("a shorter axis has fewer numbers", () => {
  const labels = (span, length, whole) => ticks(span, length, 14, whole).map(([, label]) => label);
  assert.equal(labels([0, 15], 700, true).length, 16);
  assert.deepEqual(labels([0, 15], 140, true), ["0", "5", "10", "15"]);
  assert.deepEqual(labels([0.3, 1.2], 70, false), ["0.5", "1.0"]);
  assert.deepEqual(labels([0, 15], 0, true), []);
});
