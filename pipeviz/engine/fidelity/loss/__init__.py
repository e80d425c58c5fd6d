"""Each micro-batch's share of the batch's loss under `step`, padded labels included.

split_loss.py      weights each micro-batch's loss by its rows. Most losses need nothing more
cross_entropy.py   why a cross-entropy is different: it is a mean over labels
label_counts.py    makes each one in `loss_fn` divide by the whole batch's count of labels
look_ahead.py      finds that count in advance: with label_tape.py, or else by running the model
model_in_loss.py   keeps the other stages still for a loss that runs the model itself
"""
