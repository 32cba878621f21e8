"""Ends every process of a job when one of them fails, dies or hangs, and says which one it was.

A host that waits in a collective cannot be interrupted, so this runs in threads and ends the process from there.
Every host posts a heartbeat each second. Time is counted in those beats and not by the clock, so that a job which was
suspended as a whole carries on.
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
SILENT_BEATS = 60  # A training host that misses this many is lost.
JUDGES = 2  # This many hosts watch all the others, since host 0 may be the one that hangs.
SLOW_WORK_TIMEOUTS = 6  # Slow work outside training, such as compiling, may take this many times run.timeout.
CLEANUP_BEATS = 6  # A host's cleanup may delay the end of the job for this long.

# The prefixes under which hosts post in the key-value store.
BEATS = "llmtrain/beat/"
ERRORS = "llmtrain/error/"  # A host has this Failure, and may still be cleaning up.
FAILURES = "llmtrain/failure/"  # Every host is to end at once, with this message and exit code.


class Failure(NamedTuple):
    """An error as the user gets it. `may_be_echo` marks one that a lost host could have caused, as in a collective."""

    message: str
    code: int
    may_be_echo: bool = False


class Beat(NamedTuple):
    """A host's heartbeat. `progress` and `training` are those of its `Hosts`."""

    number: int
    progress: int
    training: bool


NO_BEAT = Beat(number=-1, progress=0, training=False)


class Watchdog:
    """Watches the job from this host. `explain` words an error, and `report` shows the last message and exit code."""

    def __init__(
        self,
        hosts: Hosts,
        timeout: float,
        explain: Callable[[BaseException], Failure],
        report: Callable[[str, int], None],
    ) -> None:
        self.hosts, self.timeout, self.explain, self.report = hosts, timeout, explain, report
        self._unanswered_beats = 0
        self._failing = False
        self._ending = threading.Lock()
        self._closed = threading.Event()
        duties = (self._send_beats, self._watch_first_host, self._limit_cleanup)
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
            self._let_first_host_report(failure)
        self._end(self._message_from(hosts.index, failure), failure.code)

    def _message_from(self, host: int, failure: Failure) -> str:
        if host == 0 and not failure.may_be_echo:
            return failure.message
        return f"{self.hosts.name([host])}: {failure.message}"

    def _let_first_host_report(self, failure: Failure) -> None:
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
        except RuntimeError:  # The store runs in host 0, so that host is gone.
            silent = [0]
        self._end_if_a_host_has_erred()
        if silent:
            self._end(f"{hosts.name(silent)} stopped answering.", HOST_LOST)

    def _end_if_a_host_has_erred(self) -> None:
        """An error that a host has posted is the real cause of a silence, a stall or a broken collective."""
        with suppress(RuntimeError):
            for host, posted in self.hosts.read(ERRORS).items():
                failure = Failure(*posted)
                self._end(self._message_from(host, failure), failure.code)

    def _end(self, message: str, code: int, tell_others: bool = True) -> NoReturn:
        self._ending.acquire()  # It is never released, so only the first thread to get here reports.
        try:
            self.report(message, code)
            if tell_others:
                self.hosts.post(FAILURES, [message, code])
            if self.hosts.is_first:
                time.sleep(3 * BEAT_SECONDS)  # The store is in this process, and the others have yet to read it.
        finally:
            os._exit(code)

    def _send_beats(self) -> None:
        judge = Judge(self.hosts, self.timeout) if self.hosts.index < JUDGES else None
        for number in count():
            with suppress(RuntimeError):  # The store did not answer, which `_watch_first_host` counts.
                self._beat(number, judge)
                self._unanswered_beats = 0
            if self._closed.wait(BEAT_SECONDS):
                return

    def _beat(self, number: int, judge: "Judge | None") -> None:
        hosts = self.hosts
        hosts.post(BEATS, Beat(number, hosts.progress, hosts.training))
        if hosts.error:
            failure = self.explain(hosts.error)
            if not failure.may_be_echo:
                hosts.post(ERRORS, failure)
        for message, code in hosts.read(FAILURES).values():
            self._end(message, code, tell_others=False)
        if judge:
            beats = {host: Beat(*fields) for host, fields in hosts.read(BEATS).items()}
            if verdict := judge.verdict(beats):
                self._end_if_a_host_has_erred()
                self._end(verdict, HOST_LOST)

    def _watch_first_host(self) -> None:
        """This needs a thread of its own, because a call to the store blocks while host 0 is frozen."""
        while not self._closed.wait(BEAT_SECONDS):
            self._unanswered_beats += 1
            if self._unanswered_beats > min(self.timeout, SILENT_BEATS) + 1 and not self.hosts.is_first:
                self._end(f"{self.hosts.name([0])} stopped answering.", HOST_LOST, tell_others=False)

    def _limit_cleanup(self) -> None:
        """Ends the job if this host takes too long to clean up after an error."""
        if self.hosts.count == 1:  # A lone host keeps nobody waiting, and its cleanup finishes the save in progress.
            return
        beats = 0
        while not self._closed.wait(BEAT_SECONDS):
            if self.hosts.error and not self._failing:
                beats += 1
                if beats >= CLEANUP_BEATS:
                    self.fail(self.hosts.error)


class Judge:
    """Finds hosts that are silent, whose beats have stopped, and hosts that are stalled, whose progress has."""

    def __init__(self, hosts: Hosts, timeout: float) -> None:
        self.hosts, self.timeout = hosts, timeout
        self._last_beats: dict[int, Beat] = {}
        self._silent_for: Counter[int] = Counter()
        self._last_stall: tuple[int, bool] | None = None
        self._stalled_for = 0

    def verdict(self, posted: dict[int, Beat]) -> str | None:
        """Takes each host's latest beat, once a beat. Returns why the job must end, if it must."""
        beats = {host: posted.get(host, NO_BEAT) for host in range(self.hosts.count)}
        return self._judge_silence(beats) or self._judge_progress(beats)

    def _judge_silence(self, beats: dict[int, Beat]) -> str | None:
        lost = []
        for host, beat in beats.items():
            if beat != self._last_beats.get(host):
                self._silent_for[host] = 0
                continue
            self._silent_for[host] += 1
            # Tracing a large model can keep a host's threads from running, so it gets longer outside training.
            limit = min(self.timeout, SILENT_BEATS) if beat.training else self.timeout
            if self._silent_for[host] >= limit:
                lost.append(host)
        self._last_beats = beats
        return f"{self.hosts.name(lost)} stopped answering." if lost else None

    def _judge_progress(self, beats: dict[int, Beat]) -> str | None:
        least_progress = min(beat.progress for beat in beats.values())
        behind = [host for host, beat in beats.items() if beat.progress == least_progress]
        all_are_level = len(behind) == len(beats)
        in_slow_work = all_are_level and not all(beat.training for beat in beats.values())
        limit = self.hosts.patience if in_slow_work else self.timeout

        stall = least_progress, in_slow_work
        self._stalled_for = self._stalled_for + 1 if stall == self._last_stall else 0
        self._last_stall = stall
        if self._stalled_for <= limit + 1:  # The extra beat lets a silent host, which stalls the rest, be named first.
            return None
        who = "No host made" if all_are_level and len(beats) > 1 else f"{self.hosts.name(behind)} made no"
        return f"{who} progress for {limit:g} seconds. If that is no fault, raise run.timeout."
