import assert from "node:assert/strict";
import { test } from "node:test";
import { gameAsText, gameIn, movesIn } from "../../pipeviz/views/web/builder_storage.js";

test("a game comes back from its text", () => {
  const game = { log: ["0F0", "-", "0F1"], cap: 3, split: true, at: 0 };
  assert.deepEqual(gameIn(gameAsText(game)), game);
  assert.deepEqual(movesIn(game.log), ["0F1"]);
});

test("other text is no game, and a bad number is none", () => {
  assert.equal(gameIn("a-heading"), null);
  assert.deepEqual(gameIn("moves=&cap=-1&split=x"), { log: [], cap: null, split: false, at: 0 });
});
