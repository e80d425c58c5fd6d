// The sizes that the static pictures have too. A test compares each with Python's.

export const BASELINE = 0.35; // from the middle of a line of text, in font sizes
export const DASHES = { solid: [], dashed: [4, 4], dotted: [0.1, 4.5] };
export const FADED = 0.25; // the opacity of what is set aside
export const MARK = 12; // the room that a mark takes
export const TILE = 8; // the side of a pattern's tile
export const UPDATE_BAR = 3; // the width of an update that takes little or no time
