// What Python has in `bisect` and in `defaultdict(list)`.

/**
 * The position of the last item whose key is at most `value`, or -1. Keys must ascend.
 * @param {number[]} items
 * @param {number} value
 * @param {(item: number) => number} key
 */
export function lastUpTo(items, value, key = (item) => item) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(items[middle]) <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/**
 * Numbers sorted into lists, each under all of its keys but null.
 * @template Key
 * @param {Iterable<number>} items
 * @param {(item: number) => (Key | null)[]} keysOf
 */
export function grouped(items, keysOf) {
  /** @type {Map<Key, number[]>} */
  const groups = new Map();
  for (const item of items) {
    for (const key of keysOf(item)) {
      if (key !== null && !groups.get(key)?.push(item)) groups.set(key, [item]);
    }
  }
  return groups;
}
