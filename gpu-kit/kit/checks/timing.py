"""Are the shim's device times those of CUDA's own events, and are its records what the agent expects?"""

import time
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from kit.bench import Bench, file_name
from kit.load import mixed_load
from kit.report import Finding, met_if
from kit.schedule import Check, Failed, Section
from kit.servers import Role
from kit.shim import WORK, Capture, Kind, Record
from server.truth import LOOPS, Loop, Step

LOAD_S = 1.5
# The events also enclose the launch, and the two clocks are set against the host's separately.
TOLERANCE_MS, TOLERANCE_SHARE = 0.2, 0.05
# A graph that was traced node by node would give hundreds.
MAX_KERNELS_BESIDE_GRAPH = 8


@dataclass(frozen=True)
class Pair:
    step: Step
    copy: Record
    # What was submitted between the previous copy and this one.
    work: list[Record]


def section(bench: Bench) -> Section:
    roles: tuple[Role, ...] = ("full", "light")
    checks = [Check(f"{role}, {loop}", partial(_compare, bench, role, loop)) for role in roles for loop in LOOPS]
    heading = (
        f"median decode step by the shim and by CUDA events; met within {TOLERANCE_MS} ms "
        f"(or {TOLERANCE_SHARE:.0%} of a step's length), with one record a graph and none lost"
    )
    return Section("timing", heading, 25, checks)


def pair_up(truth: list[Step], records: Capture) -> list[Pair]:
    """A step's copy is the one submitted during its launch. No device time has a part in the pairing."""
    submitted = {record.correlation: record.start for record in records if record.kind == Kind.SUBMITTED}
    ends = [step.times.queued_ns for step in truth]
    pairs, work = [], []
    for record in sorted((record for record in records if record.kind in WORK), key=lambda it: it.correlation):
        if record.kind != Kind.COPY_TO_HOST:
            work.append(record)
            continue
        at = submitted.get(record.correlation, 0)
        if (place := bisect_left(ends, at)) < len(truth) and truth[place].times.launched_ns <= at:
            pairs.append(Pair(truth[place], record, work))
        work = []
    return pairs


def _compare(bench: Bench, role: Role, loop: Loop, name: str) -> Iterator[Finding]:
    server = bench.fleet.get_tracing(role)
    with server.running(loop) as truth, server.listener.capture() as records, mixed_load(server):
        time.sleep(LOAD_S * bench.scale)
    bench.keep_truth(f"shim-{file_name(name)}", truth)
    (bench.recordings / f"shim-{file_name(name)}.records").write_bytes(records.to_bytes())
    server.listener.require_tracing()

    pairs, tally = pair_up(truth, records), records.tally()
    decodes = [pair for pair in pairs if pair.step.kind == "decode"]
    if not decodes:
        raise Failed(f"no copy fits any of {len(truth)} steps; {tally}")
    lateness = sorted(pair.copy.arrived_ns - pair.step.times.ready_ns for pair in pairs)
    figures = {
        "steps": len(truth),
        "paired_steps": len(pairs),
        "lost_records": tally.dropped + tally.untimed,
        "ready_error_ms": median(pair.copy.end - pair.step.times.ready_ns for pair in decodes) / 1e6,
        "events_ms": median(pair.step.times.ended_ns - pair.step.times.started_ns for pair in decodes) / 1e6,
        "graphs": median(sum(record.kind == Kind.GRAPH for record in pair.work) for pair in decodes),
        "kernels": median(sum(record.kind == Kind.KERNEL for record in pair.work) for pair in decodes),
        "delivery_p99_ms": lateness[len(lateness) * 99 // 100] / 1e6,
    }
    agrees = len(pairs) == len(truth) and not figures["lost_records"] and abs(figures["ready_error_ms"]) <= TOLERANCE_MS
    if loop != "eager":
        agrees &= figures["graphs"] == 1 and figures["kernels"] <= MAX_KERNELS_BESIDE_GRAPH

    length = "untimed"
    # The light level times no kernels.
    if (role, loop) != ("light", "eager"):
        figures["shim_ms"] = median(_span_ns(pair.work) for pair in decodes) / 1e6
        length = f"{figures['shim_ms']:.3f}"
        agrees &= abs(figures["shim_ms"] - figures["events_ms"]) <= max(
            TOLERANCE_MS, TOLERANCE_SHARE * figures["events_ms"]
        )
    text = (
        "{length} and {events_ms:.3f} ms; ready {ready_error_ms:+.3f} ms; {graphs:g} graph, {kernels:g} kernels; "
        "{paired_steps} of {steps} steps, {lost_records} lost; p99 delivery {delivery_p99_ms:.0f} ms"
    ).format(length=length, **figures)
    yield Finding(met_if(agrees), name, text, figures=dict(figures))


def _span_ns(work: list[Record]) -> int:
    return max((record.end for record in work), default=0) - min((record.start for record in work), default=0)
