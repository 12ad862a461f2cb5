"""How many publicly reported faults an ordinary check catches. Run `python -m benchmarks.public_faults`.

A fault is caught if its port has the status `failed`, and a repaired port that does not pass is a false alarm. The
exit code is 1 only if a witness does not hold, since the benchmark itself is then wrong.
"""

import argparse
import sys
import time

from benchmarks.catalog import public, public_layers

FAULTS = {fault.name: fault for fault in public.FAULTS + public_layers.FAULTS}
# Witnesses run in float32. A faulty port must be off by more than the first, and a repaired one by less than the other.
LEAST_FAULT, MOST_ROUNDING = 1e-3, 1e-4


def _row(name: str, faulty: str, repaired: str, seconds: str) -> None:
    print(f"{name:<24}{faulty:<14}{repaired:<14}{seconds:>7}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=FAULTS, metavar="NAME", help="run only the fault of this name")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the weights and of the checks")
    parser.add_argument("--repaired-only", action="store_true", help="do not check the faulty ports")
    options = parser.parse_args()
    faults = [FAULTS[options.only]] if options.only else list(FAULTS.values())
    for fault in faults:
        wrong, right = fault.gap(faulty=True), fault.gap(faulty=False)
        if wrong <= LEAST_FAULT or right >= MOST_ROUNDING:
            print(
                f"The witness of {fault.name} does not hold: the faulty port is off by {wrong:.1e}, and the repaired "
                f"one by {right:.1e}.",
                file=sys.stderr,
            )
            return 1
    caught = alarms = 0
    _row("Port", "Faulty", "Repaired", "Seconds")
    for fault in faults:
        start = time.perf_counter()
        faulty = "not run" if options.repaired_only else fault.check(faulty=True, seed=options.seed).status
        repaired = fault.check(faulty=False, seed=options.seed).status
        caught += faulty == "failed"
        alarms += repaired != "passed"
        _row(fault.name, faulty, repaired, f"{time.perf_counter() - start:.1f}")
    if not options.repaired_only:
        print(f"Caught: {caught} of {len(faults)}")
    print(f"False alarms: {alarms} of {len(faults)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
