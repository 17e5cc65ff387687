"""Does the agent name the step that really made each token?"""

import shutil
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from kit.bench import Bench, file_name
from kit.load import mixed_load
from kit.recording import write_recording
from kit.report import Finding, met_if
from kit.schedule import Check, Failed, Section, Unavailable
from kit.servers import Role, Server
from server.truth import LOOPS, Loop, Step

TARGET = 0.99
LOAD_S = 3

# The true moment that each source reports as a step's `ready_ns`.
READY: dict[str, Callable[[Step], int]] = {
    "cupti": lambda step: step.times.ready_ns,
    "uprobes": lambda step: step.times.seen_ns,
    "wire": lambda step: step.written_ns,
}

Reported = list[dict[str, Any]]


@dataclass(frozen=True)
class Score:
    tokens: int
    right: int
    confident: int
    confident_and_right: int
    true_steps: int
    reported_steps: int


def section(bench: Bench) -> Section:
    sources: list[tuple[str, str, Role]] = [
        ("cupti full", "cupti", "full"),
        ("cupti light", "cupti", "light"),
        ("uprobes", "uprobes", "off"),
        ("wire", "wire", "off"),
    ]
    checks = [
        Check(f"{label}, {loop}", partial(_match, bench, source, role, loop))
        for label, source, role in sources
        for loop in LOOPS
    ]
    return Section("matching", "tokens that the agent gave their true step", 90, checks)


def score(source: str, truth: list[Step], reported: Reported) -> Score:
    """Steps are identified by time alone. Of several that claim one true step, only the nearest is that step."""
    moments = [READY[source](step) for step in truth]
    claims: dict[int, list[dict[str, Any]]] = {}
    for step in reported:
        after = bisect_left(moments, step["ready_ns"])
        around = range(max(after - 1, 0), min(after + 1, len(moments)))
        claims.setdefault(min((abs(moments[place] - step["ready_ns"]), place) for place in around)[1], []).append(step)

    right = []
    for place, steps in claims.items():
        made = {(token.trace_id, token.index) for token in truth[place].tokens}
        distances = [abs(step["ready_ns"] - moments[place]) for step in steps]
        nearest = steps[distances.index(min(distances))]
        right += [token for token in nearest["tokens"] if (token["trace_id"], token["index"]) in made]
    return Score(
        tokens=sum(len(step.tokens) for step in truth),
        right=len(right),
        confident=sum(token["confident"] for step in reported for token in step["tokens"]),
        confident_and_right=sum(token["confident"] for token in right),
        true_steps=len(truth),
        reported_steps=len(reported),
    )


def _match(bench: Bench, source: str, role: Role, loop: Loop, name: str) -> Iterator[Finding]:
    if source == "uprobes" and not bench.fleet.has_gpu:
        raise Unavailable("libcuda needs a GPU")
    if source == "uprobes" and bench.agent.refusal:
        raise Unavailable("uprobes need eBPF")
    observe = _replayed if bench.agent.refusal else _live
    truth, reported = observe(bench, bench.fleet.get(role), source, loop, file_name(name))
    bench.keep_truth(file_name(name), truth)

    own = [step for step in reported if step["source"] == source]
    if not own:
        raise Failed(f"none of the agent's {len(reported)} steps came from this source")
    found = score(source, truth, own)
    # Rounded down, so that a miss never reads as the target.
    share = found.right * 10_000 // found.tokens / 10_000
    text = (
        f"{share:.2%} of {found.tokens}; {found.confident / found.tokens:.1%} confident, "
        f"{found.confident - found.confident_and_right} of them wrong; {len(own)} steps for {len(truth)}"
    )
    replayed = bool(bench.agent.refusal)
    verdict, figures = met_if(found.right >= TARGET * found.tokens), {**vars(found), "replayed": replayed}
    yield Finding(verdict, name, f"{text}; replayed" if replayed else text, f"{TARGET:.0%}", figures)


def _live(bench: Bench, server: Server, source: str, loop: Loop, name: str) -> tuple[list[Step], Reported]:
    with server.running(loop) as truth, bench.agent.tracing(server, source, name) as tracer, mixed_load(server):
        time.sleep(LOAD_S * bench.scale)
    shutil.copy(tracer.recording, bench.recordings / f"{name}.jsonl")
    return truth, tracer.read_steps()


def _replayed(bench: Bench, server: Server, source: str, loop: Loop, name: str) -> tuple[list[Step], Reported]:
    if source == "cupti":
        server.listener.require_tracing()
    with (
        server.running(loop) as truth,
        server.listener.capture() if source == "cupti" else nullcontext() as records,
        mixed_load(server) as replies,
    ):
        time.sleep(LOAD_S * bench.scale)
    recording = bench.recordings / f"{name}.jsonl"
    write_recording(recording, server, replies, truth, records)
    return truth, bench.agent.replay(recording)
