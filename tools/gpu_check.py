"""Builds fulmen for this machine's GPU, tests it, and measures it. Needs no network.

It uses the torch that is installed, and leaves that environment as it is. The most telling steps
come first, every result is written as it comes, and a second run goes on where the first stopped.
"""

import argparse
import hashlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
TEST_PACKAGES = ("pytest", "hypothesis")
MODEL_PACKAGES = ("numpy", "transformers", "accelerate", "peft")
CONVERT_PACKAGES = (*MODEL_PACKAGES, "datasets", "trl", "pandas", "pyarrow", "matplotlib")
# The kernels that a converted model runs.
FIRST_VALUES = ("fused_attention", "blocks_and_pages")
MODEL_TESTS = ("test/hf/forward", "test/hf/families/test_own_indexers.py")
# These need packages that the GPU's machine may lack, and run no kernel that the others do not.
NOT_COLLECTED = ("megatron*", "*_snapshots")
ON_REQUEST = ("vllm",)
UNFINISHED, NOT_RUN = "FAILED: unfinished", "FAILED: not run"


@dataclass
class Step:
    command: list[str]
    seconds: float  # its turn in one run, so that it cannot starve the steps after it
    needs: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)


def plan(folder: Path, rehearsal: bool) -> dict[str, Step]:
    backend = f"--backend={'emulated' if rehearsal else 'cuda'}"

    def tests(
        name: str,
        seconds: float,
        *chosen: str,
        needs: tuple[str, ...] = (),
        tool: str = "",
        **more: str,
    ) -> Step:
        # The machine's own plugins may not fit the pytest from wheels/.
        command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload"]
        command += ["-p", "_hypothesis_pytestplugin", "-q", "--tb=short", "--maxfail=20", backend]
        command += ["-p", "resumable", f"--progress={folder / name}.jsonl", *chosen]
        if rehearsal:
            command.append(f"--one-in={120 if tool or name == 'hf' else 16}")
        elif tool:  # the emulator has guards of its own
            sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=fulmen"]
            command = [*sanitizer, f"--tool={tool}", *command, "--start-over"]
        return Step(command, seconds, TEST_PACKAGES + needs, more)

    def benchmark(name: str, seconds: float = 90, *needs: str) -> Step:
        command = [sys.executable, "benchmarks/run.py", f"gpu-{name}"]
        settings = {"FULMEN_REHEARSAL": "1"} if rehearsal else {}
        return Step([*command, f"--out={folder}/bench-{name}.json"], seconds, needs, settings)

    build = [sys.executable, "setup.py", "--quiet", "build", f"--build-lib={folder / 'library'}"]
    guards = "test/operators/test_guard_shapes.py"
    values = [f"test/operators/test_{name}.py" for name in FIRST_VALUES]
    others = ["test/operators", "test/parallel"]
    others += [f"--ignore={path}" for path in (guards, *values)]
    others += [f"--ignore-glob=*/test_{name}.py" for name in NOT_COLLECTED]
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {
        "build": Step(build, float("inf"), (), {"FULMEN_CUDA": "0" if rehearsal else "1"}),
        "guards": tests("guards", 60, guards),
        "values": tests("values", 60, *values),
        "bench-llama-32k": benchmark("llama-32k", 90, "numpy", "transformers"),
        "bench-llama-128k": benchmark("llama-128k", 240, "numpy", "transformers"),
        "train": Step([sys.executable, "test/training_check.py", backend], 90),
        "hf": tests("hf", 120, *MODEL_TESTS, needs=MODEL_PACKAGES),
        "convert": tests(
            "convert",
            90,
            "test/hf/conversion/test_narrow_conversion.py",
            needs=CONVERT_PACKAGES,
            CUDA_VISIBLE_DEVICES=first_card,
        ),
        "bench-loss": benchmark("loss"),
        "bench-attention": benchmark("attention"),
        # The caching allocator would hide an overrun inside its own blocks.
        "memcheck": tests(
            "memcheck", 120, guards, tool="memcheck", PYTORCH_NO_CUDA_MEMORY_CACHING="1"
        ),
        "test": tests("test", 240, *others, "-m", "(kernels or backends) and not big"),
        **{f"bench-{name}": benchmark(name) for name in ("matmul", "repeat", "longest")},
        "racecheck": tests("racecheck", 180, guards, tool="racecheck"),
        # It needs vLLM, and an installed fulmen, whose entry point vLLM finds.
        "vllm": Step(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--confcutdir=test/serving",
                "test/serving/test_engine.py",
            ],
            float("inf"),
            ("pytest", "vllm"),
        ),
    }


def wheels() -> list[Path]:
    return sorted((ROOT / "wheels").glob("*.whl"))


def fingerprint(card: str) -> str:
    """Earlier results hold only for the same sources, wheels, torch and card."""
    digest = hashlib.sha256(f"{card} {torch.__version__}".encode())
    digest.update(str(wheels()).encode())
    for top in ("benchmarks", "csrc", "python", "test", "torch_ext"):
        for path in sorted((ROOT / top).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


class Check:
    def __init__(self, folder: Path, out: Path, card: str) -> None:
        self.folder, self.out, self.card = folder, out, card
        self.record, self.packages = folder / "results.json", folder / "packages"
        for each in (folder, out):
            each.mkdir(parents=True, exist_ok=True)
        self.state: dict[str, Any] = {"fingerprint": fingerprint(card), "steps": {}}
        earlier = json.loads(self.record.read_text()) if self.record.exists() else {}
        if earlier.get("fingerprint") == self.state["fingerprint"]:
            self.state = earlier
        else:
            for stale in [*folder.glob("*.json*"), *folder.glob("*.log")]:
                stale.unlink()

    def verdict(self, name: str) -> str:
        return self.state["steps"].get(name, {}).get("verdict", NOT_RUN)

    def unpack(self, wheels: list[Path]) -> None:
        """They come before the machine's own packages, whose versions may be too old."""
        shutil.rmtree(self.packages, ignore_errors=True)
        for wheel in wheels:
            shutil.unpack_archive(wheel, self.packages, "zip")

    def missing(self, packages: tuple[str, ...]) -> list[str]:
        absent = (name for name in packages if not importlib.util.find_spec(name))
        return [name for name in absent if not (self.packages / name).exists()]

    def execute(self, name: str, step: Step, seconds: float) -> str:
        if missing := self.missing(step.needs):
            return f"FAILED: needs {', '.join(missing)}; see `make gpu-wheels`"
        if not shutil.which(step.command[0]):
            return f"FAILED: {step.command[0]} was not found"
        paths = [
            self.folder / "library",
            ROOT / "tools",
            self.packages,
            os.environ.get("PYTHONPATH"),
        ]
        search = os.pathsep.join(str(path) for path in paths if path)
        environment = os.environ | step.environment
        environment |= {"PYTHONPATH": search, "PYTHONUNBUFFERED": "1"}
        log = self.out / f"gpu-{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = process.wait(None if seconds == float("inf") else seconds)
            except subprocess.TimeoutExpired:
                return UNFINISHED
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # its compilers and ranks too
                    process.wait()
        if status != 0:
            print(log.read_text()[-2000:])
            return f"FAILED: see {log}"
        outcomes = set(self.outcomes(name).values())
        return "FAILED: every test was skipped" if outcomes == {"skipped"} else "ok"

    def run(self, steps: dict[str, Step], seconds: float) -> None:
        """Gives each step that has not passed a turn, and the unfinished ones what time is left."""
        deadline = time.monotonic() + seconds
        for first_turn in (True, False):
            for name, step in steps.items():
                start = time.monotonic()
                due = self.verdict(name) != "ok" if first_turn else self.verdict(name) == UNFINISHED
                if not due or start >= deadline:
                    continue
                turn = min(step.seconds if first_turn else seconds, deadline - start)
                verdict = self.execute(name, step, turn)
                before = self.state["steps"].get(name, {}).get("seconds", 0)
                spent = before + time.monotonic() - start
                self.state["steps"][name] = {"verdict": verdict, "seconds": spent}
                self.record.write_text(json.dumps(self.state, indent=1))
                (self.out / "gpu-check.txt").write_text(self.table(steps))
                print(f"{name}: {verdict}", flush=True)
                if name == "build" and verdict != "ok":
                    return

    def outcomes(self, name: str) -> dict[str, str]:
        path = self.folder / f"{name}.jsonl"
        return dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}

    def findings(self, name: str) -> list[tuple[str, str, str]]:
        """A step's tests and figures so far, also where it has not finished."""
        rows = []
        outcomes = self.outcomes(name)
        for kind in ("passed", "skipped"):
            if count := [*outcomes.values()].count(kind):
                rows.append((f"  tests {kind}", str(count), ""))
        rows += [(f"  {test}", "", "FAILED") for test in outcomes if outcomes[test] == "failed"]
        if (path := self.folder / f"{name}.json").exists():
            for row in json.loads(path.read_text())["figures"]:
                met = "met" if row.get("met") else "MISSED"
                verdict = f"target {row['target']}: {met}" if "target" in row else ""
                label = f"  {row['section']}: {row['name']}"
                rows.append((label, f"{row['value']:.4g} {row['unit']}", verdict))
        return rows

    def table(self, steps: dict[str, Step]) -> str:
        rows = []
        for name in steps:
            seconds = self.state["steps"].get(name, {}).get("seconds", 0)
            rows += [(name, f"{seconds:.0f} s", self.verdict(name)), *self.findings(name)]
        width = max(len(row[0]) for row in rows)
        lines = [f"{label:<{width}}  {value:>14}  {verdict}" for label, value, verdict in rows]
        return "\n".join([f"{self.card}, torch {torch.__version__}", *lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help="steps to run, or `bench`; default: all but vllm")
    parser.add_argument("--seconds", type=float, help="default: 560, or no limit for named steps")
    parser.add_argument(
        "--rehearsal", action="store_true", help="a sample of each step, on the emulator"
    )
    options = parser.parse_args()
    folder = ROOT / "build" / ("gpu-rehearsal" if options.rehearsal else "gpu")
    steps = plan(folder, options.rehearsal)
    if unknown := set(options.steps) - {*steps, "bench"}:
        parser.error(f"no such step: {', '.join(sorted(unknown))}; there are {', '.join(steps)}")
    if options.steps:
        chosen = {"build", *options.steps}
        steps = {name: s for name, s in steps.items() if chosen & {name, name.split("-")[0]}}
    else:
        steps = {name: step for name, step in steps.items() if name not in ON_REQUEST}

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    if options.rehearsal:
        card = "A rehearsal on the emulator, whose figures mean nothing"
        shutil.rmtree(folder, ignore_errors=True)
        steps = {name: replace(step, seconds=float("inf")) for name, step in steps.items()}
    elif card == "no GPU" and list(steps) != ["build"]:
        raise SystemExit(f"error: torch {torch.__version__} sees no GPU")
    out = folder if options.rehearsal else Path(os.environ.get("OUT", ROOT / "out"))
    check = Check(folder, out, card)
    check.unpack([] if options.rehearsal else wheels())
    unlimited = options.steps or options.rehearsal
    check.run(steps, options.seconds or (float("inf") if unlimited else 560))
    print("\n" + check.table(steps))
    if left_out := [name for name in plan(folder, options.rehearsal) if name not in steps]:
        print(f"Not asked for, and so not checked: {', '.join(left_out)}.")
    verdicts = {check.verdict(name) for name in steps}
    if verdicts & {UNFINISHED, NOT_RUN}:
        print("Run it again to go on from here.")
    sys.exit(verdicts != {"ok"})


if __name__ == "__main__":
    main()
