"""Brings the contents of an older checkpoint to the present format, in memory.

A step changes the checkpoint in place. It spells out the names and rules of its time, so that the code may move on.
"""

from actorlearner.runs.migrations.format_1 import from_format_1
from actorlearner.runs.migrations.format_2 import from_format_2

STEPS = {1: from_format_1, 2: from_format_2}
