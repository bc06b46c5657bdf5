"""CPython's socket tests must give the same results under softib as without."""

import json
import textwrap
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sandbox import PYTHON, Outcome, Sandbox, isolate, scratch, tail

# The number of parts that each is cut into, to overlap their sleeps. The longest come first.
MODULES = {
    "test_asyncio": 3,
    "test_socket": 2,
    "test_selectors": 1,
    "test_ssl": 1,
    "test_httplib": 1,
}
VARIANTS = ("native", "sdp", "eager")
# More at once than this, and cases with deadlines begin to miss them on two cores.
CONCURRENT = 15
SECONDS = 400


@dataclass(frozen=True)
class Part:
    outcome: Outcome
    cases: dict[str, tuple[str, str]]  # by name: the result and its detail
    loopback: int


def run_part(box: Sandbox, variant: str, module: str, index: str) -> None:
    """Runs inside the namespaces."""
    if variant == "eager":
        box.options = ["--eager"]
    share = [module, index, str(MODULES[module]), str(box.home / "results")]
    try:
        box.run(box.sdp(PYTHON, box.copy("cpython_cases.py"), *share), seconds=SECONDS)
    finally:
        box.write("loopback", b"%d" % box.take_count())


def collect(tools: Path | None, variant: str, module: str, index: int) -> Part:
    with scratch() as directory:
        job = ["cpython", variant, module, str(index)]
        script = Path(__file__).with_name("catalogue.py")
        used = None if variant == "native" else tools
        outcome = isolate(script, used, directory, job, SECONDS + 20)
        results, loopback = directory / "nobody" / "results", directory / "loopback"
        events = map(json.loads, results.read_text().splitlines() if results.exists() else [])
        cases = {name: (result, detail) for name, result, detail in events}
        return Part(outcome, cases, int(loopback.read_text()) if loopback.exists() else 0)


def differences(native: Part, other: Part, variant: str) -> list[str]:
    lines = []
    names = native.cases.keys() | other.cases.keys()
    for part in (native, other):
        if not part.outcome.passed:
            # It is reported once that the part stopped, not for each case that was left.
            names &= part.cases.keys()
    for name in sorted(names):
        expected, why = native.cases.get(name, ("not run", ""))
        got, detail = other.cases.get(name, ("not run", ""))
        if got != expected:
            lines.append(f"{name}: native {expected}, {variant} {got}")
            lines += textwrap.indent(tail(detail or why), "    ").splitlines()
    return lines


def compare(tools: Path | None) -> Outcome:
    shares = [(module, index) for module, count in MODULES.items() for index in range(count)]
    with ThreadPoolExecutor(CONCURRENT) as pool:
        try:
            jobs = {
                (variant, share): pool.submit(collect, tools, variant, *share)
                for share in shares
                for variant in VARIANTS
            }
            parts = {key: job.result() for key, job in jobs.items()}
        finally:
            pool.shutdown(cancel_futures=True)

    faults = []
    for (variant, share), part in parts.items():
        if not part.outcome.passed or not any(r == "passed" for r, _ in part.cases.values()):
            faults.append(f"{share[0]}, {variant}, did not run to its end:\n{part.outcome.output}")
        faults += differences(parts["native", share], part, variant)

    summary, carried = [], {}
    for variant in VARIANTS:
        own = [parts[variant, share] for share in shares]
        counts = Counter(result for part in own for result, _ in part.cases.values())
        carried[variant] = sum(part.loopback for part in own)
        results = ", ".join(f"{count} {result}" for result, count in sorted(counts.items()))
        summary.append(f"{variant}: {results}; lo carried {carried[variant]:,} bytes")
    causes = Counter(
        detail.strip().splitlines()[-1]
        for share in shares
        for result, detail in parts["native", share].cases.values()
        if result in ("failed", "error")
    )
    summary += [f"natively, {count} end in: {cause[:100]}" for cause, count in causes.items()]
    took_sdp = carried["eager"] < carried["native"] / 2
    if tools and not took_sdp:
        faults.append("with --eager, lo carried over half as much as natively: that was TCP")
    if not tools and took_sdp:
        faults.append("lo's counters vary too much between native runs to prove anything")
    return Outcome(not faults, "\n".join([*summary, *faults]))
