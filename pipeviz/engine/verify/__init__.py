"""`pv.verify`: the engine's promise, checked on your own model against plain PyTorch.

Read it in this order:

    comparison.py   which runs are made, and what is compared
    training.py     a few iterations of training, in one way
    batches.py      what each of them runs on
    sandbox.py      runs on the user's own model that leave no mark (gradients.py)
    attributes.py   which plain attributes are state, and which are logs (tallies.py)
    hidden.py       state that can be noticed, and not compared
    races.py        values that one stage may change under another
    closeness.py    what counts as rounding
    notes.py        what a verdict of "matches" does not cover
    blame.py        which layer is responsible for a difference (calls.py)
"""

from pipeviz.engine.verify.comparison import verify

__all__ = ["verify"]
