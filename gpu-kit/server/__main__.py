"""`python3 -m server`, as the kit starts it."""

import argparse
import asyncio
import faulthandler
import gc
import importlib
import signal
import socket
import sys
import threading

import torch

from server.engine import Engine
from server.front import Front


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m server")
    parser.add_argument("--device", required=True, help="the module whose open_device() gives the device")
    parser.add_argument("--listener", required=True, type=int, help="an inherited socket that is listening")
    parser.add_argument("--truth", required=True, help="the file to log the steps to")
    args = parser.parse_args()

    # A crash leaves its stacks in the log, and so does a hang, about which the kit asks before it kills.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    # As a real server ends: through the exit handlers, with whatever is in flight.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    engine = Engine(importlib.import_module(args.device).open_device())
    # A full collection of PyTorch's objects takes as long as dozens of steps.
    gc.freeze()
    with open(args.truth, "a") as truth:
        serving = Front(engine, truth).serve(socket.socket(fileno=args.listener))
        threading.Thread(target=asyncio.run, args=[serving], daemon=True).start()
        engine.run()


if __name__ == "__main__":
    main()
