"""Checks tokenprobe on a real GPU, and says how it fares against its targets. gpu-kit.md is the manual."""

import argparse
import signal
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from kit.agent import Agent
from kit.bench import Bench
from kit.checks import hazards, machine, matching, overhead, soak, timing
from kit.report import Report
from kit.schedule import Schedule
from kit.servers import Fleet

# Matching has agents replace the kit's listeners, and the hazards spoil the servers, so those two come late.
SECTIONS = {"timing": timing, "overhead": overhead, "matching": matching, "soak": soak, "hazards": hazards}
DEVICES = {"cuda": "server.cuda", "cpu": "server.cpu"}
# Of the budget, for ending the servers and writing the archives.
PACKING_S = 15


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, default="gpu-kit-results", metavar="DIR", help="where the results go")
    parser.add_argument("--device", default="cuda", help="cuda; cpu, to rehearse; or a module like server/cpu.py")
    parser.add_argument("--only", nargs="+", type=str.lower, choices=SECTIONS, default=list(SECTIONS), help="sections")
    parser.add_argument("--budget", type=float, default=460, metavar="SECONDS", help="the longest that it all may take")
    parser.add_argument("--scale", type=float, default=1, metavar="FACTOR", help="multiplies the length of every load")
    parser.add_argument(
        "--agent", type=Path, default=Path(__file__).with_name("tokenprobe"), metavar="FILE", help="the agent"
    )
    args = parser.parse_args()
    if not (PACKING_S < args.budget <= 86_400 and 0 < args.scale <= 100):
        parser.error(f"--budget must be between {PACKING_S} seconds and a day, and --scale between 0 and 100")
    if not args.agent.is_file():
        parser.error(f"there is no agent at {args.agent}: build the kit with `cargo xtask gpu-kit`, or give --agent")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {args.out} ({error.strerror}): give another --out")
    return args


def main() -> int:
    args, began = parse_arguments(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = Report(args.out)
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as folder:
        scratch = Path(folder)
        recordings, logs = scratch / "recordings", scratch / "logs"
        recordings.mkdir()
        logs.mkdir()
        device = DEVICES.get(args.device.lower(), args.device)
        fleet = Fleet(device, scratch / "libtokenprobe_cupti.so", scratch, logs)
        bench = Bench(fleet, Agent(args.agent.absolute(), scratch, logs), recordings, logs, args.scale)
        sections = [module.section(bench) for name, module in SECTIONS.items() if name in args.only]
        try:
            schedule = Schedule(report, logs / "kit.log", fleet.tidy)
            schedule.run([machine.section(bench, scratch), *sections], args.budget - PACKING_S)
        except KeyboardInterrupt:
            print(f"Interrupted. What was found so far is in {args.out}", file=sys.stderr)
            return 130
        finally:
            fleet.close()
            for kept in (logs, recordings):
                with tarfile.open(args.out / f"{kept.name}.tar.gz", "w:gz", compresslevel=4) as archive:
                    archive.add(kept, kept.name)
    return 0 if report.conclude(time.monotonic() - began) else 1


if __name__ == "__main__":
    sys.exit(main())
