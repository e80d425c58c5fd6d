"""Which layers and skips each stage has: from a Sequential, or from any model.

partition.py    the result, which is all that the rest of the engine reads
sequential.py   makes one from a Sequential, and watching/ from any model
module.py       lets a pipe stand in for its model; devices.py puts each stage on its device
summary.py      the cut as plain data, for its picture; work.py counts each block's work
"""
