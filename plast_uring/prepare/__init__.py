"""`pretokenize`: tokenizing a corpus into shards, on local or Ray workers.

docs/architecture.md follows a document through these modules. They share a few words:

- A job is one call of `pretokenize`. With `task="I/N"`, N processes each run a part of the same job.
- A unit is the text that one worker tokenizes alone: one or more pieces of files (`units.py`).
- A task is whatever a worker runs: a unit, or a step of the shuffle (`tasks.py`).
- The work folder, `.unfinished`, holds draft shards and the journal of finished tasks until the job is complete.
"""

from .api import pretokenize

__all__ = ["pretokenize"]
