// The way from a whole graph down to the module that is open.
//
// A place is a position in the root's list of nodes. Each module covers a range of places.

/** @import { Submodule, FoldPage } from "./scene.js" */

/** @typedef {{ copies: Submodule[], module: Submodule, start: number }} Step `start` is its first place */

export class ModulePath {
  /** @type {Step[]} */
  steps = [];

  /**
   * @param {FoldPage[]} pages
   * @param {number | null} root its page
   */
  constructor(pages, root) {
    this.pages = pages;
    this.root = root;
  }

  /** The page that shows; undefined if it was left out. */
  get page() {
    const number = this.steps.length ? this.steps[this.steps.length - 1].module.page : this.root;
    return number === null ? undefined : this.pages[number];
  }

  /** The place at which the page's own begin. */
  get start() {
    return this.steps.at(-1)?.start ?? 0;
  }

  /**
   * Go into one of the modules that a box stands for: that around a place, or else the first.
   * @param {Submodule[]} copies
   * @param {number} place
   */
  open(copies, place) {
    const module = copies.find((each) => this.#leadsTo(each, place)) ?? copies[0];
    this.steps.push({ copies, module, start: this.start + module.offset });
  }

  /**
   * Go back until only `depth` steps are left.
   * @param {number} depth
   */
  close(depth) {
    this.steps.length = Math.max(depth, 0);
  }

  /**
   * Take another copy at one step, and the same way on from there as far as it leads.
   * @param {number} depth
   * @param {number} copy
   */
  choose(depth, copy) {
    const [{ copies, start }, length] = [this.steps[depth], this.steps.length];
    const within = this.start - start;
    const size = this.steps[length - 1].module.size;
    this.close(depth);
    this.open(copies, this.start + copies[copy].offset);
    this.#descend(this.start + within, length, size);
  }

  /**
   * Bring a place onto the page, and stay as deep as before, or go to `depth`.
   * @param {number} place
   */
  follow(place, depth = this.steps.length) {
    const isAround = (/** @type {Step} */ { start, module }) =>
      start <= place && place < start + module.size;
    const lost = this.steps.findIndex((step) => !isAround(step));
    if (lost >= 0) this.close(lost);
    this.#descend(place, depth);
  }

  /**
   * The modules of the smallest box on the page that holds a place, and at least `size` places.
   * @param {number} place
   */
  #around(place, size = 1) {
    const holds = (/** @type {Submodule} */ module) =>
      module.size >= size && this.#leadsTo(module, place);
    const boxes = this.page?.opens.filter((copies) => copies.some(holds)) ?? [];
    return boxes.sort((a, b) => a[0].size - b[0].size).at(0);
  }

  /** @type {(place: number, depth: number, size?: number) => void} */
  #descend(place, depth, size) {
    while (this.steps.length < depth) {
      const copies = this.#around(place, size);
      if (!copies) return;
      this.open(copies, place);
    }
  }

  /** @type {(module: Submodule, place: number) => boolean} */
  #leadsTo({ offset, size }, place) {
    return this.start + offset <= place && place < this.start + offset + size;
  }
}
