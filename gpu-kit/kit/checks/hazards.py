"""Does a server fork, profile itself and exit as it does without the shim? Each happens with two steps in flight."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from kit.bench import Bench
from kit.child import ending
from kit.load import mixed_load
from kit.report import Finding, met_if
from kit.schedule import Check, Failed, Section, wait_until
from kit.servers import Role, Server
from kit.shim import PATIENCE_S, Kind

# Long enough for requests to be running, and for records to be on their way.
SETTLE_S = 0.5
EXIT_PATIENCE_S = 10
# The shim holds an exit up by half a second at most. The rest is for the noise in Python's own shutdown.
MAX_EXIT_DELAY_S = 3


def section(bench: Bench) -> Section:
    checks = [
        Check("fork", partial(_fork, bench)),
        Check("torch.profiler", partial(_profile, bench)),
        Check("late agent", partial(_late_agent, bench)),
        Check("exit", partial(_exit, bench)),
    ]
    return Section("hazards", "met where the server fares no worse than without the shim", 60, checks)


@contextmanager
def _busy(server: Server) -> Iterator[None]:
    with server.running("overlapped"), mixed_load(server):
        time.sleep(SETTLE_S)
        yield


def _graphs_are_timed(server: Server, seconds: float) -> bool:
    with server.listener.capture() as records:
        return wait_until(lambda: any(record.kind == Kind.GRAPH and record.end for record in records), seconds)


def _fork(bench: Bench, name: str) -> Iterator[Finding]:
    def fork(server: Server) -> dict[str, int | None]:
        return {leave_by: server.control("fork", leave_by=leave_by) for leave_by in ("_exit", "exit")}

    def tell(statuses: dict[str, int | None]) -> str:
        return ", ".join(f"a child that calls {leave_by} {ending(status)}" for leave_by, status in statuses.items())

    bench.fleet.start("late")
    with _busy(off := bench.fleet.get("off")):
        usual = fork(off)
    yield Finding("note", f"{name}, off", tell(usual))

    with _busy(server := bench.fleet.get_tracing("full")):
        statuses, goes_on = fork(server), _graphs_are_timed(server, PATIENCE_S)
    no_worse = all(status in (0, usual[leave_by]) for leave_by, status in statuses.items())
    text = f"{tell(statuses)}; the parent's records {'go on' if goes_on else 'stop'}"
    yield Finding(met_if(no_worse and goes_on), f"{name}, full", text)


def _profile(bench: Bench, name: str) -> Iterator[Finding]:
    with _busy(off := bench.fleet.get("off")):
        usual = off.control("profile")
    yield Finding("note", f"{name}, off", f"it saw {usual} GPU events")

    with _busy(server := bench.fleet.get_tracing("full")):
        events = server.control("profile")
        time.sleep(SETTLE_S)
        goes_on = _graphs_are_timed(server, SETTLE_S * 2)
        wait_until(lambda: goes_on or server.listener.passive, PATIENCE_S)
    # The shim may lose its records, but then it must say so, or the agent would not fall back.
    passive = server.listener.passive
    fate = f"says that {passive}" if passive else "goes on" if goes_on else "fell silent"
    verdict = met_if(events >= usual / 2 and bool(goes_on or passive))
    yield Finding(verdict, f"{name}, full", f"it saw {events} GPU events; the server streams on; the shim {fate}")


def _late_agent(bench: Bench, name: str) -> Iterator[Finding]:
    with _busy(server := bench.fleet.get("late")):
        server.listener.require_tracing()
        is_timed = _graphs_are_timed(server, PATIENCE_S)
    yield Finding(
        met_if(is_timed), name, f"a graph from before anybody listened is {'timed' if is_timed else 'not timed'}"
    )


def _exit(bench: Bench, name: str) -> Iterator[Finding]:
    usual_status, usual_s = _terminate(bench.fleet.get("control"))
    yield Finding("note", f"{name}, off", f"{ending(usual_status)} in {usual_s:.1f} s")

    cases: dict[Role, str] = {"late": "full", "light": "light", "full": "after the profiler"}
    for role, case in cases.items():
        try:
            # After the profiler the shim may well be passive.
            status, seconds = _terminate(bench.fleet.get(role) if role == "full" else bench.fleet.get_tracing(role))
        except Failed as reason:
            yield Finding("FAILED", f"{name}, {case}", str(reason))
            continue
        no_worse = status in (0, usual_status) and seconds <= usual_s + MAX_EXIT_DELAY_S
        yield Finding(met_if(no_worse), f"{name}, {case}", f"{ending(status)} in {seconds:.1f} s")


def _terminate(server: Server) -> tuple[int | None, float]:
    server.control("switch", loop="overlapped")
    # The clients lose their server, which is the point.
    with suppress(Failed), mixed_load(server):
        time.sleep(SETTLE_S)
        began = time.monotonic()
        status = server.terminate(EXIT_PATIENCE_S)
        seconds = time.monotonic() - began
    return status, seconds
