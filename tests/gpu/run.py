"""Runs the device tests and a selection of the suites on a GPU, or on the stand-in for one.

It uses this interpreter's own torch, installs nothing into it, and needs no network.
"""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SECONDS = 470
SUITES = [
    "suites/models.parity.toml",
    "suites/test_lm_head.py",
    "suites/test_dtensor.py::mlp",
    "suites/test_moe.py::expert_parallel",
    "suites/test_moe.py::scatter",
]
# These would add time, and no code path that the others lack.
LEFT_OUT = "tp3 or tp4 or moe3 or moe4 or scatter_list or scatter_dict_equal"
ON_HARDWARE = [
    "suites/test_moe.py::triton",
    "suites/test_transformers_moe.py",
    "suites/test_transformers_tp.py::llama",
    *("--parity-examples=2", "--parity-dtype=float32,float16,bfloat16", "--parity-report=reports/gpu"),
    *("-k", f"not ({LEFT_OUT} or qwen3_moe or all_reduce)", "-n", "4"),
]
ON_THE_STAND_IN = [
    *("--parity-examples=1", "--parity-dtype=float32", "--parity-report=reports/gpu-emulated"),
    *("-k", f"not ({LEFT_OUT} or mistral or deepseek)", "-n", "2"),
]


def register(site: Path) -> None:
    """Declare this checkout's entry points, without which pytest finds no plugin and parity no backend."""
    folder = site / f"pytest_parity-{PROJECT['version']}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: pytest-parity\nVersion: {PROJECT['version']}\n")
    lines = []
    for group, points in PROJECT["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))


def require_packages(site: Path, stand_in: bool) -> None:
    extras = PROJECT["optional-dependencies"]
    # Of the extra `hf`, these tests read no image and no sound.
    needed = [*PROJECT["dependencies"], "transformers", "accelerate", "pytest-xdist"]
    needed += [] if stand_in else extras["triton"]
    names = [re.split(r"[^\w-]", requirement)[0] for requirement in needed]
    path = [str(site), *sys.path]
    if missing := [name for name in names if not any(importlib.metadata.distributions(name=name, path=path))]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Install what is missing, or put its wheels into a folder "
            "and name that, as in `make gpu WHEELS=wheels`."
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.", allow_abbrev=False)
    parser.add_argument("--stand-in", action="store_true", help="emulate two cuda devices on a CPU build of torch")
    parser.add_argument("--wheels", type=Path, help="a folder with wheels of the packages that are missing here")
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        if options.wheels:
            wheels = sorted(options.wheels.glob("*.whl")) or sys.exit(f"There are no wheels in {options.wheels}.")
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site]
            subprocess.run([*pip, *wheels], check=True)
        register(site)
        require_packages(site, options.stand_in)
        path = [site, ROOT, ROOT / "backends", *[Path(__file__).resolve().with_name("stand_in")] * options.stand_in]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([*map(str, path), *filter(None, [os.getenv("PYTHONPATH")])]),
            "FAKE_GPUS": str(2 * options.stand_in),
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "0",
        }
        # This also builds the stand-in, before several processes need it.
        probe = "import torch; torch.cuda.is_available() or exit(f'torch {torch.__version__} finds no GPU.')"
        if status := subprocess.run([sys.executable, "-c", probe], env=environment).returncode:
            return status
        command = [sys.executable, "-m", "pytest", "tests/gpu", *SUITES, "--parity-device=cuda", "-rsfE"]
        command += ["--parity-require=local,tp,moe", "--dist=worksteal"]
        command += ON_THE_STAND_IN if options.stand_in else ON_HARDWARE
        try:
            return subprocess.run([*command, *others], cwd=ROOT, env=environment, timeout=SECONDS).returncode
        except subprocess.TimeoutExpired:
            sys.exit(f"The run was ended after {SECONDS} s. The report holds the items that had finished.")


if __name__ == "__main__":
    sys.exit(main())
