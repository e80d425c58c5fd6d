"""Recording and running on `torch.distributed.pipelining`, with one process per rank.

`to_torch`   schedule.py hands a `pv.Schedule` to PyTorch's runtime
`record`     watcher.py times one rank's tasks, mailbox.py carries them to rank 0, and recording.py
             merges them there
`run`        job.py uses both for one step of a pipe. stages.py fits its stages to the runtime;
             processes.py starts a worker.py for each rank, and pickling.py sends it the job
"""

from pipeviz.distributed.job import Result, run
from pipeviz.distributed.recording import record
from pipeviz.distributed.schedule import to_torch

__all__ = ["Result", "record", "run", "to_torch"]
