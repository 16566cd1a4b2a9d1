"""Time xpoptim against its peers, interleaved in one run. Run it with nothing else running."""

import argparse
import warnings
from pathlib import Path

from benchmarks import report
from benchmarks.suites import SUITES


def main():
    listing = "\n".join(f"  {name:15}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="the default is all of them")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the results")
    args = parser.parse_args()
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}: choose from {', '.join(SUITES)}")

    warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch's own Adagrad
    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    print(report.HEADER)
    for name in args.suites or SUITES:
        for result in SUITES[name]():
            results.append(result)
            print(report.row(result), flush=True)
    written = [args.out / "bench.json", args.out / "bench.png"]
    report.write_json(results, written[0])
    if not report.write_chart(results, written[1]):
        written.pop()
    print("\nWrote", " and ".join(map(str, written)))


if __name__ == "__main__":
    main()
