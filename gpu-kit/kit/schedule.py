"""Runs checks within a time budget. One that fails or hangs takes neither the others nor their time."""

import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from kit.report import Finding, Report

# A check may take this many times its even share of what its section has left, but only half of each other's.
LEEWAY = 3
SHORTEST_CHECK_S = 1


class Unavailable(Exception):
    """The check does not apply on this machine."""


class Failed(Exception):
    """The check cannot go on, for a reason that is known and that leaves the servers usable."""


class OutOfTime(BaseException):
    """No `Exception`, so that a check cannot swallow it."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[str], Iterable[Finding]]


@dataclass(frozen=True)
class Section:
    name: str
    heading: str
    # Its share of the budget. What it leaves goes to those after it.
    weight: float
    checks: Sequence[Check]


@dataclass(frozen=True)
class Schedule:
    report: Report
    # Where the stack of an unforeseen error goes.
    log: Path
    # Called after each check, with whether it broke off at an unknown point.
    tidy: Callable[[bool], None]

    def run(self, sections: Sequence[Section], seconds: float) -> None:
        end = time.monotonic() + seconds
        weights = [section.weight for section in sections]
        for place, section in enumerate(sections, 1):
            self.report.begin(section.name, section.heading)
            section_end = end - seconds * sum(weights[place:]) / sum(weights)
            for done, check in enumerate(section.checks):
                to_come = len(section.checks) - done
                even_share = (section_end - time.monotonic()) / to_come
                self._attempt(check, even_share * min(LEEWAY, 1 + (to_come - 1) / 2))

    def _attempt(self, check: Check, seconds: float) -> None:
        if seconds < SHORTEST_CHECK_S:
            return self.report.add(Finding("FAILED", check.name, "no time was left for it; raise --budget"))
        broke_off = False
        try:
            with _time_limit(seconds):
                for finding in check.run(check.name):
                    self.report.add(finding)
        except Unavailable as reason:
            self.report.add(Finding("not run", check.name, str(reason)))
        except Failed as reason:
            self.report.add(Finding("FAILED", check.name, str(reason)))
        except (Exception, OutOfTime) as error:  # noqa: BLE001 - it is reported, and the rest go on
            broke_off = True
            with self.log.open("a") as log:
                print(f"{check.name}:", traceback.format_exc(), file=log)
            what = f"stopped after {seconds:.0f} s" if isinstance(error, OutOfTime) else f"{error!r:.200}"
            self.report.add(Finding("FAILED", check.name, f"{what}; see {self.log.name} among the logs"))
        self.tidy(broke_off)


def seconds_left() -> float:
    """For the check that is running."""
    return signal.getitimer(signal.ITIMER_REAL)[0]


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise OutOfTime

    signal.signal(signal.SIGALRM, interrupt)
    # It repeats, because the clean-up that it sets off can hang too.
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
