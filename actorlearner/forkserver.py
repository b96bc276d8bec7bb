"""Imported by the fork server alone, before anything else."""

import signal

from actorlearner.processes import STOP_SIGNALS

# A scheduler signals every process of a job. The server must outlive that: it reports its children's exit codes.
# It ends by itself once its parent and its children are gone.
for _number in STOP_SIGNALS:
    signal.signal(_number, lambda *_: None)
