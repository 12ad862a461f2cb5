"""How large the HTML report gets, and how long it takes to open: python -m benchmarks.reports [REPORT.json]

The results of a real run, by default of the gallery, are repeated under other names and with other numbers, so that
they do not compress better than those of a large run would.
"""

from __future__ import annotations

import argparse
import itertools
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, sync_playwright

from parity.reports.files import read_report
from parity.reports.page import render
from parity.reports.report import Report
from parity.results.result import Result

_LOADS = 3
_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def varied(value: Any, rng: random.Random) -> Any:
    if isinstance(value, dict):
        return {key: varied(item, rng) for key, item in value.items()}
    if isinstance(value, list):
        return [varied(item, rng) for item in value]
    return value * rng.uniform(0.5, 1) if isinstance(value, float) else value


def repeated(results: Sequence[Result], count: int) -> list[Result]:
    rng, stored, copies = random.Random(0), [result.to_dict() for result in results], []
    for number in range(count):
        lap, data = number // len(stored), varied(stored[number % len(stored)], rng)
        data["shapes"] = [{dim: rng.randint(1, 2 * size + 1) for dim, size in s.items()} for s in data["shapes"]]
        copies.append(Result.from_dict(data | {"id": f"{data['id']}{lap}", "case": f"{data['case']}_{lap}"}))
    return copies


def timings(browser: Browser, file: Path) -> list[float]:
    """Seconds to the first frame after loading (main thread's CPU, then clock), to open a result, and to search."""
    page = browser.new_page()
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.goto(file.as_uri())
    marks = [0.0, page.evaluate(_PAINTED)]
    metrics = {metric["name"]: metric["value"] for metric in tools.send("Performance.getMetrics")["metrics"]}
    page.evaluate("async () => { location.hash = results.at(-1).id; await reveal(); }")
    marks.append(page.evaluate(_PAINTED))
    page.evaluate("async () => { form.elements.search.value = '_1'; await filter(); }")
    marks.append(page.evaluate(_PAINTED))
    page.close()
    return [metrics["ThreadTime"], *((end - start) / 1000 for start, end in itertools.pairwise(marks))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path)
    parser.add_argument("--results", type=int, default=5000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        if arguments.report is None:
            gallery = Path(__file__).with_name("gallery.py")
            subprocess.run([sys.executable, "-m", "pytest", gallery, "--parity-report", folder], capture_output=True)
        real = read_report(arguments.report or Path(folder, "report.json"))
        mixes = {
            "the run itself": real.results,
            "the same mix": repeated(real.results, arguments.results),
            "only passes": repeated([r for r in real.results if r.passed], arguments.results),
        }
        if failures := [result for result in real.results if result.failure]:
            mixes["only failures"] = repeated(failures, arguments.results)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        print(f"Chromium {browser.version}, the median of {_LOADS} loads\n")
        print("| Results | Page | Writing, CPU | Opening, CPU | Opening | Last result | Search |\n" + "|---" * 7 + "|")
        for name, results in mixes.items():
            file, started = Path(folder, "page.html"), time.process_time()
            file.write_text(render(Report(environment=real.environment, results=results)), encoding="utf-8")
            seconds = [time.process_time() - started]
            seconds += map(statistics.median, zip(*(timings(browser, file) for _ in range(_LOADS)), strict=True))
            cells = [
                f"{len(results):,}, {name}",
                f"{file.stat().st_size / 1e6:.1f} MB",
                *(f"{s:.2f} s" for s in seconds),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
