"""`pv.task`: records the tasks of an engine that is not ours.

task.py            the block that a user puts around each task
marker.py          hears those marks, and finds the backward tasks that have none
running.py         which task each thread is in
forward_watch.py   which task and layer made each autograd node, with new_nodes.py
step_log.py        sorts the tasks into steps, and makes a `Run` of each; layers.py names its layers
"""

from pipeviz.engine.recording.marked.task import task

__all__ = ["task"]
