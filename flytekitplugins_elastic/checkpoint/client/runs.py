"""Where the last step of each of a task's runs is.

A run is a `train` or `fit` of a resumable Trainer, or else the program's own calls of `save`. Memory holds the steps of
the run that saved last. Before another run saves, the newest of them is persisted, and its run reads it from the blob
store from then on. So a run that is over takes no memory, and no step is newer than the record of those before it.
"""

from __future__ import annotations

from ...system.log import logger
from ..format.messages import FindLastSteps, FindResume, Persist, Resume, Step, name_of_last_step
from .connection import Client, give_standalone_server_a_folder


class LastSteps:
    """Each method takes what the worker has saved last. Every rank makes the same calls, and gets the same answers."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.switches = 0
        """How often a run has saved after another."""
        self._answers: dict[int, dict[str, Resume] | None] = {}
        self._adopted: tuple[Step, str] | None = None
        self._has_warned = False

    def of(self, run: str, saved: Step | None) -> Resume | None:
        newest = self.newest(saved)
        return newest if newest is None or self.run_of(newest.step) == run else (self._stored() or {}).get(run)

    def of_all(self, saved: Step | None) -> dict[str, Resume]:
        newest = self.newest(saved)
        return {} if newest is None else (self._stored() or {}) | {self.run_of(newest.step): newest}

    def newest(self, saved: Step | None) -> Resume | None:
        resume: Resume | None = self._client.ask(FindResume(saved), Resume | None)
        return resume

    def run_of(self, step: Step) -> str:
        return self._adopted[1] if self._adopted and self._adopted[0].version == step.version else step.run

    def adopt(self, step: Step, run: str) -> None:
        """Releases that allowed one run in a task gave its steps no name."""
        self._adopted = step, run

    def set_aside(self, step: Step) -> None:
        """Waits until it is stored."""
        run = self.run_of(step)
        if self._stored() is not None:
            self._client.ask(Persist(step, name_of_last_step(run)), str)
        elif not (self._has_warned or self._client.rank):
            self._has_warned = True
            logger.warning(
                "this job has no blob store, and memory holds only the run that saved last. After a fault, %s and any "
                "run after it begin again: set checkpoint_path",
                run or "the state of checkpoint.save",
            )
        self.switches += 1

    def _stored(self) -> dict[str, Resume] | None:
        if self.switches not in self._answers:
            give_standalone_server_a_folder()
            answer = self._client.ask(FindLastSteps(self.switches), dict[str, Resume] | None)
            self._answers = {self.switches: answer}
        return self._answers[self.switches]
