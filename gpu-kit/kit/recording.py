"""Writes the recording that the agent would have made (docs/recording.md), for a machine that refuses eBPF.

The GPU events are the shim's own. The times of requests and tokens come from the client and the server, in place of
the probes, and say nothing of which step made a token.
"""

import json
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from kit.load import Reply
from kit.servers import Server
from kit.shim import WORK, Capture, Kind, Record
from server.truth import Step

TICK_NS = 10_000_000
# Longer than the analysis waits for anything.
TAIL_NS = 3_000_000_000
MAX_IDLE_IN_RUN_NS = 250_000

# A line, and when the agent would have learnt of it.
Timed = tuple[int, dict[str, object]]


def write_recording(file: Path, server: Server, replies: list[Reply], steps: list[Step], shim: Capture | None) -> None:
    pid = server.process.pid
    timed = [*_requests(server, replies, steps), *_gpu_events(pid, shim or Capture())]
    first, last = min(at for at, _ in timed), max(at for at, _ in timed)
    timed += [(at, {"tick": at}) for at in range(first, last + TAIL_NS, TICK_NS)]

    lines: list[dict[str, object]] = [
        {"format": "tokenprobe-recording", "version": 1, "agent": "gpu-kit"},
        {"process": {"pid": pid, "target": 0, "ancestors": []}},
    ]
    if shim:
        lines.append({"gpu": {"pid": pid, "kind": {"shim_connected": {"times_kernels": server.role != "light"}}}})
        # It had been flushing before the capture began.
        lines.append({"gpu": {"pid": pid, "kind": {"flushed": first}}})
    lines += [line for _, line in sorted(timed, key=lambda line: line[0])]
    file.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in [*lines, {"end": {}}]))


def _requests(server: Server, replies: list[Reply], steps: list[Step]) -> Iterator[Timed]:
    written: dict[str, list[int]] = {reply.trace_id: [] for reply in replies}
    for step in steps:
        for token in step.tokens:
            written[token.trace_id].append(token.written_ns)
    wall_clock_lead = time.time_ns() - time.monotonic_ns()

    for number, reply in enumerate(replies, 1):
        head = {
            "unix_nanos": reply.sent_ns + wall_clock_lead,
            "pid": server.process.pid,
            "server_port": server.port,
            "route": "/v1/completions",
            "operation": "text_completion",
            "trace": {"trace_id": reply.trace_id, "span_id": f"{number:016x}"},
        }
        tokens = written[reply.trace_id]
        events: list[tuple[int, object]] = [
            (reply.sent_ns, {"started": head}),
            (reply.sent_ns, {"asked": {"stream": True}}),
            (reply.sent_ns, {"responded": {"status": 200, "streamed": True}}),
            *((at, {"token": {"choice": 0, "content": "answer"}}) for at in tokens),
            (tokens[-1], {"finished": {"choice": 0, "reason": "length"}}),
            (tokens[-1], {"ended": "ok"}),
        ]
        for at, kind in events:
            yield at, {"request": {"id": number, "at": at, "kind": kind}}


def _gpu_events(pid: int, shim: Capture) -> Iterator[Timed]:
    submitted: dict[int, int] = {}
    pending: list[Record] = []
    for record in shim:
        kinds: list[object] = []
        if record.kind == Kind.SUBMITTED:
            submitted[record.correlation] = record.start
        elif record.kind in (*WORK, Kind.KERNEL_SUBMITTED):
            pending.append(record)
        elif record.kind == Kind.DROPPED:
            kinds = ["dropped"]
        elif record.kind == Kind.FLUSHED:
            activities = [{"activity": _activity(run, submitted)} for run in _runs(pending, submitted)]
            kinds, pending = [*activities, {"flushed": record.start}], []
        for kind in kinds:
            yield record.arrived_ns, {"gpu": {"pid": pid, "kind": kind}}


@dataclass
class Run:
    """A graph, a copy, or kernels that the agent would merge (agent/src/gpu/shim/activities.rs)."""

    first: Record
    last: Record
    count: int = 1
    idle_ns: int = 0

    def absorb(self, record: Record, boundaries: Container[int]) -> bool:
        last = self.last
        idle_ns = self.idle_ns + (max(record.start - last.end, 0) if record.end else 0)
        joins = (
            record.kind in (Kind.KERNEL, Kind.KERNEL_SUBMITTED)
            and (record.kind, record.stream, bool(record.end)) == (last.kind, last.stream, bool(last.end))
            and idle_ns <= MAX_IDLE_IN_RUN_NS
            and not any(order in boundaries for order in range(last.correlation, record.correlation))
        )
        if joins:
            self.last, self.count, self.idle_ns = record, self.count + 1, idle_ns
        return joins


def _runs(records: list[Record], boundaries: Container[int]) -> list[Run]:
    runs: list[Run] = []
    for record in sorted(records, key=lambda record: record.correlation):
        if not (runs and runs[-1].absorb(record, boundaries)):
            runs.append(Run(record, record))
    return runs


def _activity(run: Run, submitted: dict[int, int]) -> dict[str, object]:
    first = run.first
    works: dict[int, object] = {
        Kind.GRAPH: {"graph": {"id": first.detail}},
        Kind.COPY_TO_HOST: {"copy_to_host": {"bytes": first.detail}},
    }
    return {
        "work": works.get(first.kind, {"kernels": {"count": run.count}}),
        "order": first.correlation,
        "stream": first.stream,
        "submitted": first.start if first.kind == Kind.KERNEL_SUBMITTED else submitted.get(first.correlation),
        "ran": {"start": first.start, "end": run.last.end - run.idle_ns} if first.start and first.end else None,
    }
