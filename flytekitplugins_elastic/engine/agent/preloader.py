"""Learns which libraries a node's workers import, and has them imported for the next round.

the start method's warm process
└── one branch with what the workers share, such as Transformers
    └── one branch for each worker, with what reads its rank at import, such as Lightning
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from ...system.log import logger
from ...system.threads import is_set_within, start_task, together
from ..spec import Spec
from ..worker.imports.footprint import Footprint
from ..worker.wire import WorkerEvent
from .branch import Branch, SpoiledError
from .import_plan import plan_imports
from .process import Launcher, Process, ProcessSpec
from .start_methods import SpawnMethod, StartMethod

WORTHWHILE = 0.05
"""Seconds of imports from which a branch pays for its memory."""
MAX_SETBACKS = 8


class Preloader:
    def __init__(self, spec: Spec, launcher: Launcher) -> None:
        has_later_rounds = spec.join.max_restarts > 0 or spec.join.nodes.max > 1
        self._learns = spec.start_method == "warm" and has_later_rounds
        self._spec, self.launcher, self._origin = spec, launcher, launcher.start_method
        self._footprints: dict[tuple[str, tuple[str, ...]], Footprint] = {}
        self._barred_modules: set[str] = set()
        self._barred_variables: set[str] = set()
        self._left_out: dict[str, str] = {}
        self._shared: Branch | None = None
        self._own: dict[int, Branch] = {}
        self._retired: list[Branch] = []
        """They stay until the round is over, since some of its workers may have yet to be forked."""
        self._specs: Sequence[ProcessSpec] = ()
        self._causes: set[str] = set()
        """The variables for which workers of this round have started over."""
        self._setbacks, self._has_said = 0, False
        self._due, self._settled = asyncio.Event(), asyncio.Event()
        self._settled.set()
        self._task = start_task("preloader", self._keep_up())

    async def place(self, specs: Sequence[ProcessSpec]) -> list[tuple[Launcher, ProcessSpec]]:
        """Gives each worker the warmest process that suits it."""
        await self.launcher.until_ready()  # The warm process may have been killed since the last round.
        self._close_retired()
        deadline = time.monotonic() + 1 + 2 * self._seconds  # By then the workers would have made the imports too.
        while not self._settled.is_set() and time.monotonic() < deadline:
            for branch in self._branches:
                branch.hurry()
            await is_set_within(self._settled, 0.05)
        self._specs, self._causes = specs, set()
        self._plan_again()
        return [
            (
                replace(self.launcher, start_method=self._warmest(index, spec)),
                replace(spec, tells_imports=self._learns and index == 0),
            )
            for index, spec in enumerate(specs)
        ]

    def hear(self, process: Process, event: WorkerEvent) -> None:
        if event.kind == "mismatch":
            self._on_mismatch(process, event)
        elif self._knows_origin(process):
            for footprint in event.imports:
                self._footprints.setdefault((footprint.module, footprint.names), footprint)
            self._plan_again()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._retire()
        self._close_retired()

    def _warmest(self, index: int, spec: ProcessSpec) -> StartMethod:
        if (own := self._own.get(index)) and own.suits(spec.env):
            return own
        return self._shared if self._shared and self._shared.is_ready else self._origin

    def _knows_origin(self, process: Process) -> bool:
        """A worker tells only what it had to import itself, which is too little once its warm process is given up."""
        return process.origin is not self.launcher.start_method or not self._is_cold

    def _on_mismatch(self, process: Process, event: WorkerEvent) -> None:
        variable, came_from = event.variable, process.origin
        if variable not in self._causes:
            self._causes.add(variable)
            what = (
                f"rank {process.spec.rank} sets {variable} before it imports {event.library}, which was imported ahead"
            )
            if event.starts_over:
                logger.info("%s: starting it again in a new interpreter", what)
            elif not process.spec.is_standby:
                logger.warning("%s: starting all workers again. To spare that, set it at the top of the program", what)
            if isinstance(came_from, Branch) and variable not in self._barred_variables:
                self._barred_variables.add(variable)
            elif not self._is_cold:
                self._origin, self._footprints = SpawnMethod(), {}
            elif isinstance(
                came_from, Branch
            ):  # Nothing else is left to try, and the next round must not meet the same.
                self._setbacks = MAX_SETBACKS
            self._start_afresh()
        if event.starts_over:
            process.origin = SpawnMethod()
        elif self._is_cold:
            process.origin = self.launcher.start_method

    @property
    def _is_cold(self) -> bool:
        return self._origin is not self.launcher.start_method

    @property
    def _seconds(self) -> float:
        return sum(footprint.seconds for footprint in self._footprints.values())

    @property
    def _branches(self) -> list[Branch]:
        return [*self._own.values(), *filter(None, [self._shared])]

    def _plan_again(self) -> None:
        if self._seconds >= WORTHWHILE and self._setbacks < MAX_SETBACKS:
            self._settled.clear()
            self._due.set()

    def _start_afresh(self) -> None:
        self._task.cancel()
        self._retire()
        self._settled.set()
        self._task = start_task("preloader", self._keep_up())
        self._plan_again()

    def _retire(self) -> None:
        self._retired += self._branches
        self._shared, self._own = None, {}

    def _close_retired(self) -> None:
        while self._retired:
            self._retired.pop().close()

    async def _keep_up(self) -> None:
        while await self._due.wait():
            self._due.clear()
            try:
                await self._import_ahead()
            except (SpoiledError, OSError) as error:
                self._retire()
                self._close_retired()
                self._note_setback(error)
            if not self._due.is_set():
                self._settled.set()

    async def _import_ahead(self) -> None:
        plan = plan_imports([*self._footprints.values()], self._barred_modules, self._barred_variables)
        for module in sorted(plan.left_out.keys() - self._left_out.keys()):
            logger.info("%s reads %s at import, so each restart imports it again", module, plan.left_out[module])
        self._left_out = plan.left_out
        if self._shared and not self._shared.is_ready:
            raise SpoiledError
        if not self._is_cold:
            await self.launcher.until_ready()
        shared = self._shared = self._shared or Branch(self._origin, self._spec.env, required=self._spec.libraries[:1])
        await shared.load(plan.shared)
        for index, spec in enumerate(self._specs if plan.per_rank else ()):
            if index in self._own and not self._own[index].suits(spec.env):
                self._own.pop(index).close()
            self._own[index] = self._own.get(index) or Branch(shared, spec.env, knows_rank=True)
        await together(own.load(plan.per_rank) for own in self._own.values())
        if not self._has_said and self._seconds >= 1 and not self._due.is_set():
            self._has_said = True
            logger.info("the workers' libraries are imported ahead, so a restart need not wait for them")

    def _note_setback(self, error: Exception) -> None:
        self._setbacks += 1
        if trouble := error.trouble if isinstance(error, SpoiledError) else None:
            self._barred_modules.add(trouble.module)
            logger.info("%s %s, so each restart imports it again", trouble.module, trouble.why)
        if self._setbacks == MAX_SETBACKS:
            logger.warning("importing ahead has failed %d times, so each restart imports the libraries", MAX_SETBACKS)
        self._plan_again()
