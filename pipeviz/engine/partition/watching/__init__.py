"""Turns any model's `forward` into a list of steps, by watching it run.

*Blocks* are the modules that stay whole and are called for real. *Glue* is what `forward` does
between them: adding a residual, making a mask, taking the loss. One watched run gives a *tape*:

    h = self.embed(ids)              embed(0) -> 1         a block
    h = h + self.layer(h)            layer(1) -> 2         a block
                                     add(1, 2) -> 3        glue

A stage is a stretch of the tape. Read `tape.py`, and then `cut_model.py`, which does all this:

    1. watch a forward         `watcher` sees the `blocks`, and `glue` the rest; `writer` notes both
    2. choose the cut, once    `cutting`
    3. find a batch's tapes    `library` keeps each tape for as long as its `reads` hold
    4. split them by rows      `reductions` and `corrections` make the micro-batches add up to the
                               batch; `mixing` tests that; `updates` and `effects` happen only once
    5. replay them             `programs` has each stage's part of a tape, and `stages` runs it
"""
