"""Running one stage in worker processes, which are replaced when they crash or hang."""

import multiprocessing
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait

from benchmarks.gpu import worker
from benchmarks.gpu.report import Journal
from benchmarks.gpu.rows import Result, Setting, Stage, Status

_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_PATIENCE = 30  # seconds that a row may always take before it counts as hung
_DYING = 1  # seconds to wait for killed workers. One that is stuck in the driver takes longer.


class _Worker:
    """A process, and the row that it is at: None until it has listed the stage's rows."""

    def __init__(self, stage: Stage, setting: Setting, journal: Journal, due: float) -> None:
        self.pipe, theirs = _SPAWN.Pipe()
        arguments = (theirs, stage, setting, journal.log)
        self.process = _SPAWN.Process(target=worker.serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()  # so that its death ends the pipe
        self.row: int | None = None
        self.began, self.due = time.monotonic(), due


class Supervisor:
    """Hands out a stage's rows in order, and gives the journal a result for every one."""

    def __init__(self, stage: Stage, setting: Setting, journal: Journal, seconds: float) -> None:
        self._stage, self._setting, self._journal = stage, setting, journal
        self._deadline = time.monotonic() + seconds
        # Beside other workers, a hung row holds up nobody, so a slow one may take its time.
        self._patience = seconds if stage.is_parallel else max(_PATIENCE, seconds / 2)
        self._workers: list[_Worker] = []
        self._ended: list[_Worker] = []
        self._rows: list[tuple[str, str]] = []  # their names, and their lines in the summary
        self._waiting: deque[int] = deque()
        self._is_listed = False

    def run(self, jobs: int) -> None:
        why = "out of time"
        try:
            for _ in range(jobs if self._stage.is_parallel else 1):
                self._start()
            while self._workers and time.monotonic() < self._deadline:
                soonest = min(one.due for one in self._workers)
                wait([one.pipe for one in self._workers], soonest - time.monotonic())
                for one in list(self._workers):
                    self._attend(one)
        except KeyboardInterrupt:
            why = "interrupted"
            raise
        finally:
            self._close(why)

    def _start(self) -> None:
        if time.monotonic() < self._deadline:
            self._workers.append(_Worker(self._stage, self._setting, self._journal, self._deadline))

    def _attend(self, one: _Worker) -> None:
        try:
            message = one.pipe.recv() if one.pipe.poll() else None
        except (EOFError, OSError):
            one.process.join(_DYING)
            self._lose(one, f"the process crashed, with exit code {one.process.exitcode}")
            return
        match message:
            case None if one.due <= time.monotonic() < self._deadline:
                self._lose(one, f"it hung: there was no result after {self._patience:.0f} s")
            case worker.Listing(rows):
                if not self._is_listed:
                    self._rows, self._is_listed = rows, True
                    self._waiting.extend(range(len(rows)))
                self._assign(one)
            case worker.Outcome(result, is_sound):
                self._journal.add(result)
                if is_sound:
                    self._assign(one)
                else:
                    self._replace(one)

    def _assign(self, one: _Worker) -> None:
        if not self._waiting:
            self._end(one)
            return
        one.row, one.began = self._waiting.popleft(), time.monotonic()
        one.due = min(one.began + self._patience, self._deadline)
        with suppress(OSError):  # if it has just died, the next read says so
            one.pipe.send((one.row, one.due - one.began))

    def _lose(self, one: _Worker, note: str) -> None:
        self._record(one.row, "failed", note, time.monotonic() - one.began)
        self._replace(one)

    def _replace(self, one: _Worker) -> None:
        self._end(one)
        if one.row is None:  # it could not start, and neither could another
            self._is_listed |= not self._workers
        elif self._waiting:
            one.process.join(_DYING)  # the next needs its memory on the GPU
            self._start()

    def _end(self, one: _Worker) -> None:
        one.process.kill()  # it has flushed its log, and tearing CUDA down politely takes seconds
        one.pipe.close()
        self._workers.remove(one)
        self._ended.append(one)

    def _record(self, row: int | None, status: Status, note: str, seconds: float = 0.0) -> None:
        name, line = (worker.WHOLE_STAGE, "") if row is None else self._rows[row]
        self._journal.add(Result(self._stage.name, name, status, note, seconds, line=line))

    def _close(self, why: str) -> None:
        for one in list(self._workers):
            self._end(one)
            if one.row is not None:
                self._record(one.row, "unfinished", why, time.monotonic() - one.began)
        for row in self._waiting if self._is_listed else [None]:
            self._record(row, "unfinished", why)
        patience = time.monotonic() + _DYING
        for one in self._ended:
            one.process.join(max(0.0, patience - time.monotonic()))
