// What views/builder ships to the page. Actions are named as in a schedule: "2F5".

export interface Action {
  name: string;
  label: string;
  stage: number;
  kind: string;
  microbatch: number;
  rank: number;
  /** The role of its colour. */
  role: string;
  length: number;
  /** How many more micro-batches its rank has in flight after it. */
  memory: number;
  /** Each must be placed or ruled out first. Its result arrives `delay` after its end. */
  needs: { name: string; delay: number; why: string }[];
  rules_out: string[];
  /** What a hint says that it is good for. */
  purpose: string;
}

/** A way to play a game out: see schedules/hints.py. */
export interface Way {
  preferred: string;
  rows: string[][];
}

export interface Score {
  name: string;
  makespan: number;
  /** The bubble fraction; null while that is not known. */
  idle: number | null;
  peak: number | null;
}

export interface Rival extends Score {
  splits: boolean;
  /** Its rows, each joined by spaces; none where that would give the answer away. */
  rows: string[];
}

export interface Rules {
  size: string;
  unit: "clocks" | "seconds";
  footnote: string;
  ranks: number;
  microbatches: number;
  rank_of_stage: number[];
  actions: Action[];
  /** Empty if there are to be no hints. */
  ways: Way[];
  rivals: Rival[];
  /** A set puzzle has a par, and its player cannot change its rules. */
  set: { par: number; cap: number | null; split: boolean } | null;
}

/** All that a player has done. */
export interface Game {
  /** The moves in order, with "-" wherever the player started again. */
  log: string[];
  cap: number | null;
  split: boolean;
  /** When a player last changed it, in milliseconds. Of two copies the later one counts. */
  at: number;
}

/** Where the page stands. */
export interface Place {
  /** The game's name in the browser's storage, if it is to be kept there. */
  key: string | null;
  /** Whether the game is kept in the URL too. */
  in_url: boolean;
  /** The name of the downloaded file, without its suffix. */
  file: string;
  /** What to say once the schedule is finished. */
  closing: string;
}

export interface Traits {
  _rules: Rules;
  _game: Game;
  _place: Place;
  /** Python asked for a hint, and no move was made since. */
  _hinted: boolean;
}
