"""Does memory stay flat? The eager loop at the full level gives CUPTI, the shim and the agent the most records."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from kit.bench import Bench
from kit.load import mixed_load
from kit.report import Finding, met_if
from kit.schedule import Check, Section, Unavailable, seconds_left
from server.truth import Loop

MIB = 1 << 20
# Above all that the shim may allocate on the host, and that it lets CUPTI allocate on the GPU.
MAX_GROWTH_MIB = {"server": 32, "GPU": 64, "agent": 32}
SAMPLES = 12
WARM_UP_SAMPLES = 3
SOAK_S: dict[Loop, float] = {"eager": 45, "overlapped": 12}
AGENT_SOAK_S = 18
# What NVML should give on any GPU, and what only some have.
BASIC_METRICS = ("hw_gpu_utilization_ratio", "hw_gpu_memory_usage_bytes", "hw_power_watts")
OTHER_METRICS = (
    "hw_energy_joules_total",
    "tokenprobe_gpu_sm_activity_ratio",
    "tokenprobe_gpu_process_memory_usage_bytes",
)


def section(bench: Bench) -> Section:
    checks = [Check(f"shim, {loop}", partial(_soak_shim, bench, loop)) for loop in SOAK_S]
    limits = ", ".join(f"{limit} ({owner})" for owner, limit in MAX_GROWTH_MIB.items())
    heading = f"memory growth in MiB after the first quarter; met within {limits}, with no record lost"
    return Section("soak", heading, 90, [*checks, Check("agent, eager", partial(_soak_agent, bench))])


def _soak_shim(bench: Bench, loop: Loop, name: str) -> Iterator[Finding]:
    server = bench.fleet.get_tracing("full")
    gauges = {"server": server.resident_bytes, "GPU": lambda: server.control("foreign_bytes")}
    seconds = min(SOAK_S[loop] * bench.scale, seconds_left() * 0.6)
    with server.running(loop), server.listener.capture() as records, mixed_load(server):
        before = server.thread_seconds("tokenprobe")
        series = _watch(gauges, seconds)
        after = server.thread_seconds("tokenprobe")
    server.listener.require_tracing()

    (is_flat, growth), tally = _growth(series), records.tally()
    text = f"{growth} in {seconds:.0f} s; {tally.timed} records, {tally.untimed} untimed, {tally.dropped} dropped"
    if before is not None and after is not None:
        text += f"; its thread took {(after - before) / seconds:.1%} of a core"
    is_whole = tally.timed > 0 and not (tally.untimed or tally.dropped)
    yield Finding(met_if(is_flat and is_whole), name, text, figures={"bytes": series, **tally._asdict()})


def _soak_agent(bench: Bench, name: str) -> Iterator[Finding]:
    if bench.agent.refusal:
        raise Unavailable("the agent needs eBPF; doctor.log has what NVML offers")
    has_gpu = bench.fleet.has_gpu
    server = bench.fleet.get("full" if has_gpu else "off")
    seconds = min(AGENT_SOAK_S * bench.scale, seconds_left() * 0.6)
    with (
        server.running("eager"),
        bench.agent.tracing(server, "cupti" if has_gpu else "wire", "soak") as tracer,
        mixed_load(server),
    ):
        series = _watch({"agent": tracer.resident_bytes}, seconds)
        page = tracer.page("/metrics") or ""
    (bench.logs / "metrics.txt").write_text(page)

    samples = page.splitlines()
    losses = [line for line in samples if line.startswith("tokenprobe_agent_losses_total") and float(line.split()[-1])]
    is_flat, growth = _growth(series)
    text = f"{growth} in {seconds:.0f} s, to {series['agent'][-1] / MIB:.0f}; losses: {' '.join(losses) or 'none'}"
    yield Finding(met_if(is_flat and bool(page) and not losses), name, text, figures={"bytes": series})
    if has_gpu:
        absent = [metric for metric in BASIC_METRICS + OTHER_METRICS if f"\n{metric}{{" not in page]
        text = (
            f"absent: {', '.join(absent)}" if absent else "utilisation, memory, power, energy, GPM and per-process use"
        )
        yield Finding(met_if(not set(absent) & set(BASIC_METRICS)), "NVML", text, figures={"absent": absent})


def _watch(gauges: dict[str, Callable[[], int | None]], seconds: float) -> dict[str, list[int]]:
    series: dict[str, list[int]] = {}
    for _ in range(SAMPLES):
        time.sleep(seconds / SAMPLES)
        for owner, gauge in gauges.items():
            if (value := gauge()) is not None:
                series.setdefault(owner, []).append(value)
    return series


def _growth(series: dict[str, list[int]]) -> tuple[bool, str]:
    growth = {owner: (values[-1] - values[WARM_UP_SAMPLES - 1]) / MIB for owner, values in series.items()}
    is_flat = all(grown <= MAX_GROWTH_MIB[owner] for owner, grown in growth.items())
    return is_flat, ", ".join(f"{owner} {grown:+.1f}" for owner, grown in growth.items())
