"""Scheduling puzzles: what the builder plays and `pipeviz grade` judges. They need no torch."""

from pipeviz.puzzles.files import find_puzzle
from pipeviz.puzzles.ladder import LADDER
from pipeviz.puzzles.puzzle import Puzzle

__all__ = ["LADDER", "Puzzle", "find_puzzle"]
