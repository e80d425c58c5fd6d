// What Python ships to the explorer; views/scene writes it. A test holds real scenes against this.
//
// A column is an array with one entry per event, per gap or per node. An `EventIndex` points into
// the columns by event, and a `SentenceIndex` into a pass's `sentences`.

import type { Shape } from "./shapes.js";

export type EventIndex = number;
export type SentenceIndex = number;
export type AxisName = "clock" | "measured" | "projected";
export type TimeUnit = "clocks" | "seconds" | "steps";
export type MemoryUnit = "bytes" | "micro-batches";

export interface Scene {
  /** The passes that came along, of the trace's `passCount`. */
  passes: Pass[];
  passCount: number;
  modules: Module[];
  sources: string[];
  /** The colour role of each kind of task, by its letter. */
  taskRoles: Record<string, string>;
  patterns: Patterns;
  /** Where a step's time goes, over all passes. */
  diagnosis: { wide: Diagram; phone: Diagram } | null;
  /** The view to show first, if the run has it. */
  opensOn: string;
  bubbleDefinition: string;
}

/** For each patterned colour role, its tile as an SVG path, and the weight of its lines. */
export type Patterns = Record<string, [outline: string, weight: number]>;

/** `source` points into `Scene.sources`, and `children` into `Scene.modules`. */
export interface Module {
  name: string;
  type: string;
  text?: string;
  source: number;
  children?: number[];
}

export interface Pass {
  index: number;
  title: string;
  subtitle: string;
  /** What the reader calls the first stage, rank and micro-batch. Sentences have it applied. */
  numberFrom: number;
  failure: string | null;
  warnings: string[];
  /** Empty in a run without tasks. */
  rankNames: string[];
  stages: Stage[];
  memoryUnit: MemoryUnit;
  events: Events;
  /** Only the events of portals have an entry. */
  portals: Record<EventIndex, PortalNote>;
  axes: { clock: Axis; measured?: Axis; projected?: Axis };
  /** Templates; trace/explanations/sentences.py lists their holes. */
  sentences: string[];
  facts: [name: string, value: string][][];
  diagrams: Record<string, Diagram>;
  ops: FoldedGraphs | null;
  visits: Visits;
  /** Every second stage of each rank. */
  secondStages: number[];
  secondStageKey: Key;
  /** The names of the marks at each end of a task. */
  marks: Record<EventIndex, { start: string[]; end: string[] }>;
  markShapes: Record<string, Shape[]>;
  keys: Key[];
  /** Tasks that change the weights, and tasks that run on the second copy of the model. */
  updates: EventIndex[];
  onSecondCopy: EventIndex[];
  /** Tasks that overlap. */
  pairs: [first: EventIndex, second: EventIndex][];
}

/** An entry of a legend; its sample is drawn around (0, 0). */
export type Key = [sample: Shape[], label: string];

/** `layers` and `glue` point into `Scene.modules`. */
export interface Stage {
  device: string;
  layers: number[];
  glue: number[];
}

/** The columns by event that are the same on every axis. */
export interface Events {
  /** One character per event: a task's kind, or a space for plumbing. */
  letter: string;
  /** Null for plumbing. */
  rank: (number | null)[];
  name: SentenceIndex[];
  stage: (number | null)[];
  microbatch: (number | null)[];
  node: (number | null)[];
  /** The task that an event is part of. A task is its own owner. */
  owner: (EventIndex | null)[];
  /** Points into `Pass.facts`. */
  facts: number[];
}

export interface PortalNote {
  portal: number;
  name: string;
  mark: string;
  status: string;
  /** The end of its task at which the memory curves show this event. */
  edge: "start" | "end";
}

/** One pass on one time axis. */
export interface Axis {
  unit: TimeUnit;
  makespan: number;
  /** The times that the cursor steps through. */
  stops: number[];
  /** Whether tasks begin and end on whole clocks. */
  clocked: boolean;
  assumptions: string;
  figures: [makespan: string, idle: string] | null;
  overview: { headline: string; reason: string };
  utilization: number[];
  /** By start. */
  tasks: EventIndex[];
  critical: EventIndex[];

  /** When the cursor meets each event. */
  at: number[];
  headline: SentenceIndex[];
  reason: SentenceIndex[];
  /** The task that `reason` names. */
  other: (EventIndex | null)[];
  /** Plumbing has no span of its own: it starts and ends `at` its time. */
  start: number[];
  end: number[];
  /** What a task waited for, in words and as a task. */
  wait: (SentenceIndex | null)[];
  blocker: (EventIndex | null)[];
  needs: EventIndex[][];

  /** By node: when it is made. */
  made: number[];
  /** By visit: when it ends. */
  visited: number[];

  gaps: Gaps;
  /** Runs of tasks that use one version of the weights. */
  versions: [rank: number, start: number, end: number, version: number, isStale: boolean][];
  /** Tensors that take time to reach another rank. */
  sends: [sender: EventIndex, receiver: EventIndex, start: number, end: number, role: string][];
  /** More for the legend. Those of the versions show only where the timeline has room for them. */
  keys: Key[];
  versionKeys: Key[];
  /** By rank. */
  memory: Curve[];
  diagrams: Record<string, Diagram>;
}

/** The columns by gap, by rank and then by time. */
export interface Gaps {
  rank: number[];
  start: number[];
  end: number[];
  /** The task that ends the gap. */
  next: (EventIndex | null)[];
  /** The task that `reason` names. */
  other: (EventIndex | null)[];
  /** The task that the gap waited for, and the gap in which that task waited too. */
  cause: (EventIndex | null)[];
  earlier: (number | null)[];
  headline: SentenceIndex[];
  reason: SentenceIndex[];
}

/** `totals[k]` holds from `times[k]` until the next time. */
export interface Curve {
  times: number[];
  totals: number[];
  peak: number;
}

/** Where a drawing shows time: `start` to `end` run from `left` to `right`. */
export interface TimeScale {
  start: number;
  end: number;
  left: number;
  right: number;
  top: number;
  bottom: number;
}

/** An `svg`, or a `notice` that says why there is none. */
export interface Diagram {
  svg?: string;
  notice?: string;
  caption?: string;
  scale?: TimeScale | null;
}

/** The columns by visit: each time that autograd ran a node, in order. */
export interface Visits {
  node: number[];
  task: (EventIndex | null)[];
  /** The node's inputs that got no gradient from it. */
  skipped: number[][];
  /** The visit in which a node raised. */
  failed: number | null;
}

/** Modules and tasks that look alike share a page. A page of null was left out. */
export interface FoldedGraphs {
  pages: FoldPage[];
  /** By forward action, or "" without tasks: the first page, and the node at each place. */
  roots: Record<string, [page: number | null, nodes: number[]]>;
}

/** Its shapes name places, from its own first on. A shape's `data-opens` points into `opens`. */
export interface FoldPage {
  svg: string;
  /** For each box that opens, the modules that it stands for. */
  opens: Submodule[][];
}

/** A module that opens. Its `size` places begin `offset` after those of the page around it. */
export interface Submodule {
  name: string;
  page: number | null;
  offset: number;
  size: number;
}
