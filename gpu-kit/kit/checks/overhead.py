"""How many tokens per second does the shim cost?

Four servers take turns at the same batch, so that drifts in clocks and temperature touch all alike. Two of them have
no shim: what they differ by is no effect of the shim, and widens every interval.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import comb, inf
from statistics import median

from kit.bench import Bench
from kit.load import full_batch
from kit.report import Finding, Verdict
from kit.schedule import Check, Failed, Section, seconds_left
from kit.servers import Role, Server
from server.truth import LOOPS, SLOTS, Loop, Step

ROUNDS_S: dict[Loop, float] = {"eager": 45, "graph": 22, "overlapped": 22}
TOKENS = 48
# The greatest share of tokens per second that may be lost.
TARGETS: dict[tuple[Role, Loop], float] = {
    ("light", "eager"): 0.03,
    ("light", "graph"): 0.01,
    ("light", "overlapped"): 0.01,
    ("full", "graph"): 0.01,
    ("full", "overlapped"): 0.01,
}


@dataclass(frozen=True)
class Loss:
    median: float
    least: float
    most: float

    @classmethod
    def between(cls, baseline: list[float], rates: list[float], bias: float = 0) -> "Loss":
        """With the sign test's 95% interval, which a stray slow round does not move. It takes six rounds to have one."""
        losses = sorted(1 - rate / base for base, rate in zip(baseline, rates, strict=True))
        rounds = len(losses)
        outside = sum(sum(comb(rounds, k) for k in range(cut + 1)) <= 0.025 * 2**rounds for cut in range(rounds))
        least, most = (losses[outside - 1], losses[-outside]) if outside else (-inf, inf)
        return cls(median(losses), least - bias, most + bias)

    def against(self, target: float) -> Verdict:
        return "met" if self.most <= target else "MISSED" if self.least > target else "unclear"


def section(bench: Bench) -> Section:
    checks = [Check(loop, partial(_compare, bench, loop)) for loop in reversed(LOOPS)]
    return Section("overhead", "decode tokens per second, and the share lost, with its 95% interval", 100, checks)


def decode_rate(steps: list[Step]) -> float:
    """Over the steps that decode a full batch. Prefills are eager in every loop, and would blur them."""
    full = [step for step in steps if step.kind == "decode" and len(step.tokens) == SLOTS]
    if len(full) < 2:
        raise Failed("the requests of a batch did not run together")
    return SLOTS * (len(full) - 1) * 1e9 / (full[-1].written_ns - full[0].written_ns)


def _compare(bench: Bench, loop: Loop, name: str) -> Iterator[Finding]:
    servers = [bench.fleet.get("off"), bench.fleet.get("control")]
    shimmed: tuple[Role, ...] = ("light", "full")
    for role in filter(bench.fleet.can_have, shimmed):
        try:
            server = bench.fleet.get_tracing(role)
            server.control("switch", loop=loop)
            servers.append(server)
        except Failed as reason:
            yield Finding("FAILED", f"{name}, {role}", str(reason))

    rates = _take_turns(servers, loop, min(ROUNDS_S[loop] * bench.scale, seconds_left() / 2))
    off = rates["off"]
    yield Finding("note", f"{name}, off", f"{median(off):.0f}; rounds: {len(off)}", figures={"rates": off})
    bias = abs(Loss.between(off, rates["control"]).median)
    for server in servers[1:]:
        role, target = server.role, TARGETS.get((server.role, loop))
        if server.listener.passive:
            yield Finding("FAILED", f"{name}, {role}", f"the shim went passive: {server.listener.passive}")
            continue
        loss = Loss.between(off, rates[role], bias if role in shimmed else 0)
        interval = f"{loss.least:+.2%} to {loss.most:+.2%}" if loss.most < inf else "too few rounds"
        yield Finding(
            loss.against(target) if target else "note",
            f"{name}, {role}",
            f"{median(rates[role]):.0f}, losing {loss.median:+.2%} ({interval})",
            f"at most {target:.0%}" if target else None,
            {"rates": rates[role], "loss": loss.median},
        )


def _take_turns(servers: list[Server], loop: Loop, seconds: float) -> dict[Role, list[float]]:
    """The first round only warms up. Each starts with another server."""
    rates: dict[Role, list[float]] = {server.role: [] for server in servers}
    deadline, rounds = time.monotonic() + seconds, 0
    while rounds < 2 or time.monotonic() < deadline:
        first = rounds % len(servers)
        for server in servers[first:] + servers[:first]:
            with server.running(loop) as steps:
                full_batch(server, TOKENS)
            rates[server.role] += [decode_rate(steps)] if rounds else []
        rounds += 1
    return rates
