"""Ends every process of a job when one of them fails, dies or hangs, and says which one it was.

A host that waits in a collective cannot be interrupted, so this runs in threads and ends the process from there.
Time is counted in beats, so that a job which was suspended as a whole goes on.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import NamedTuple, NoReturn

from llmtrain.trainer.cluster.hosts import Hosts

HOST_LOST = 5  # the exit code
BEAT_SECONDS = 1.0
SILENT_BEATS = 60
JUDGES = 2  # host 0 may be the one that hangs
SLOW_WORK_TIMEOUTS = 6
CLEANUP_BEATS = 6  # how long a host's cleanup may keep its error from the others
BEATS, ERRORS, FAILURES = "llmtrain/beat/", "llmtrain/error/", "llmtrain/failure/"


class Failure(NamedTuple):
    message: str
    code: int
    may_be_echo: bool = False  # of a lost host, as the error of a collective is


class Watchdog:
    """A host posts its error under ERRORS while it cleans up, and under FAILURES to end the job."""

    def __init__(
        self,
        hosts: Hosts,
        timeout: float,
        explain: Callable[[BaseException], Failure],
        report: Callable[[str, int], None],
    ) -> None:
        self.hosts, self.timeout, self.explain, self.report = hosts, timeout, explain, report
        self._unanswered = 0
        self._failing = False
        self._ending = threading.Lock()
        self._closed = threading.Event()
        duties = (self._beat, self._await_answers, self._await_cleanup)
        self._threads = [threading.Thread(target=duty, daemon=True) for duty in duties]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def fail(self, error: BaseException) -> NoReturn:
        """Ends the job for an error on this host."""
        self._failing = True
        hosts, failure = self.hosts, self.explain(error)
        if failure.may_be_echo and hosts.count > 1:
            self._end_if_a_host_is_lost()
        elif not hosts.is_first:
            self._give_way(failure)
        self._end(self._signed(failure, hosts.index), failure.code)

    def _signed(self, failure: Failure, host: int) -> str:
        if host == 0 and not failure.may_be_echo:
            return failure.message
        return f"{self.hosts.name([host])}: {failure.message}"

    def _give_way(self, failure: Failure) -> None:
        """An error that all hosts have is the first host's to report, once it has freed the run's folder."""
        with suppress(RuntimeError):
            self.hosts.post(ERRORS, failure)
            time.sleep(2 * BEAT_SECONDS)
            while 0 in self.hosts.read(ERRORS):
                time.sleep(BEAT_SECONDS)

    def _end_if_a_host_is_lost(self) -> None:
        hosts = self.hosts
        try:
            before = hosts.read(BEATS)
            time.sleep(5 * BEAT_SECONDS)
            silent = [host for host, beat in hosts.read(BEATS).items() if beat == before.get(host)]
        except RuntimeError:  # the store went with the first host
            silent = [0]
        self._end_if_a_host_has_erred()
        if silent:
            self._end(f"{hosts.name(silent)} stopped answering.", HOST_LOST)

    def _end_if_a_host_has_erred(self) -> None:
        """Its error is then the cause of a silence, a stall or a broken collective."""
        with suppress(RuntimeError):
            for host, posted in self.hosts.read(ERRORS).items():
                failure = Failure(*posted)
                self._end(self._signed(failure, host), failure.code)

    def _end(self, message: str, code: int, tell: bool = True) -> NoReturn:
        self._ending.acquire()
        try:
            self.report(message, code)
            if tell:
                self.hosts.post(FAILURES, [message, code])
            if self.hosts.is_first:
                time.sleep(3 * BEAT_SECONDS)  # the store is in this process, and the others have yet to read it
        finally:
            os._exit(code)

    def _beat(self) -> None:
        hosts, judge = self.hosts, Judge(self.hosts, self.timeout)
        for beat in count():
            with suppress(RuntimeError):  # which leaves the beat unanswered
                hosts.post(BEATS, [beat, hosts.progress, hosts.training])
                if hosts.error and not (own := self.explain(hosts.error)).may_be_echo:
                    hosts.post(ERRORS, own)
                for message, code in hosts.read(FAILURES).values():
                    self._end(message, code, tell=False)
                if hosts.index < JUDGES and (verdict := judge.verdict(hosts.read(BEATS))):
                    self._end_if_a_host_has_erred()
                    self._end(verdict, HOST_LOST)
                self._unanswered = 0
            if self._closed.wait(BEAT_SECONDS):
                return

    def _await_answers(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            self._unanswered += 1
            if self._unanswered > min(self.timeout, SILENT_BEATS) + 1 and not self.hosts.is_first:
                self._end(f"{self.hosts.name([0])} stopped answering.", HOST_LOST, tell=False)

    def _await_cleanup(self) -> None:
        """A lone host keeps nobody waiting, and its cleanup finishes the save in progress."""
        beats = 0
        while self.hosts.count > 1 and not self._closed.wait(BEAT_SECONDS):
            if self.hosts.error and not self._failing and (beats := beats + 1) >= CLEANUP_BEATS:
                self.fail(self.hosts.error)


class Judge:
    """Takes each host's [beat, progress, whether it is training], once a beat."""

    def __init__(self, hosts: Hosts, timeout: float) -> None:
        self.hosts, self.timeout = hosts, timeout
        self.last: dict[int, list[int]] = {}
        self.silent: Counter[int] = Counter()
        self.stalled = 0
        self.state: tuple[int, bool] | None = None

    def verdict(self, beats: dict[int, list[int]]) -> str | None:
        name, everyone = self.hosts.name, range(self.hosts.count)
        now = {host: beats.get(host, [-1, 0, False]) for host in everyone}
        last, self.last = self.last, now
        self.silent = Counter({host: self.silent[host] + 1 for host in last if now[host] == last[host]})
        # Tracing a large model can keep a host's threads from running, so it gets longer outside training.
        limits = {True: min(self.timeout, SILENT_BEATS), False: self.timeout}
        if lost := [host for host, beats in self.silent.items() if beats >= limits[bool(now[host][2])]]:
            return f"{name(lost)} stopped answering."

        least = min(progress for _, progress, _ in now.values())
        behind = [host for host in everyone if now[host][1] == least]
        waiting = len(behind) < len(everyone) or all(training for *_, training in now.values())
        limit = self.timeout if waiting else self.hosts.patience
        state = least, waiting
        self.stalled, self.state = self.stalled + 1 if state == self.state else 0, state
        if self.stalled <= limit + 1:  # a silent host, which stalls the rest, is named first
            return None
        who = f"{name(behind)} made no" if len(behind) < len(everyone) or len(everyone) == 1 else "No host made"
        return f"{who} progress for {limit:g} seconds. If that is no fault, raise run.timeout."
