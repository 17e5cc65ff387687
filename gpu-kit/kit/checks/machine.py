"""What the kit is running on, and what that allows."""

import platform
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from kit.bench import Bench
from kit.report import Finding
from kit.schedule import Check, Section
from kit.servers import Role


def section(bench: Bench, shim_folder: Path) -> Section:
    checks = [
        Check("agent", partial(_agent, bench, shim_folder)),
        Check("eBPF", partial(_ebpf, bench)),
        Check("server", partial(_server, bench)),
        Check("shim, light", partial(_shim, bench, "light")),
        Check("shim, full", partial(_shim, bench, "full")),
    ]
    return Section("machine", "what the kit runs on", 75, checks)


def _agent(bench: Bench, shim_folder: Path, name: str) -> Iterator[Finding]:
    bench.agent.output("install-shim", shim_folder)
    bench.fleet.start("off", "control", "light", "full")
    system = f"Linux {platform.release()}, {' '.join(platform.libc_ver())}"
    yield Finding("note", name, f"{bench.agent.output('--version')} on {system}")
    doctor = bench.agent.run("doctor")
    (bench.logs / "doctor.log").write_text(doctor.stdout + doctor.stderr)


def _server(bench: Bench, name: str) -> Iterator[Finding]:
    facts = bench.fleet.get("off").control("describe")
    versions = [f"{part} {version}" for part, version in facts.items() if version and part != "device"]
    yield Finding("note", name, ", ".join([facts["device"], *versions]), figures=facts)


def _ebpf(bench: Bench, name: str) -> Iterator[Finding]:
    bench.agent.try_probes()
    if refusal := bench.agent.refusal:
        yield Finding("note", name, f"refused, so tokens are timed by the server and replayed ({refusal})")
    else:
        yield Finding("note", name, "the probes attach")


def _shim(bench: Bench, role: Role, name: str) -> Iterator[Finding]:
    version = bench.fleet.get_tracing(role).listener.cupti_version
    yield Finding("met", name, f"traces with CUPTI {version}", figures={"cupti_version": version})
