"""The long soak: `python -m tests.soak`. It prints its figures, and fails as a test would."""

import argparse
import tempfile

from tests.soak.soak import Plan, check, soak, write_model

MIB = 1 << 20


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="of 1,000 requests each (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    plan = Plan(args.rounds, 1000, streams=1000, kv_bytes=16 * MIB, allowed_growth=2 * MIB, seed=args.seed)
    with tempfile.TemporaryDirectory() as folder:
        report = soak(write_model(folder), plan)
    show(report)
    check(report, plan)
    print("Passed: every request had one ending, memory was flat, and no page is held.")


def show(report):
    ledger, metrics = report.ledger, report.metrics
    print(f"\n{'requests':>9} {'KV pools computed':>18} {'front MiB':>10} {'engine MiB':>11}")
    for requests, computed, front, engine in report.samples:
        print(f"{requests:9,} {computed / report.kv_tokens:18.1f} {front / MIB:10.1f} {engine / MIB:11.1f}")
    print(f"\n{ledger.outcomes.total():,} requests in {report.seconds:.0f} s:")
    for outcome, count in ledger.outcomes.most_common():
        print(f"{count:9,} {outcome}")
    endings = ", ".join(f"{metrics[reason]:,.0f} {reason}" for reason in ("stop", "length", "abort", "error"))
    print(f"Most open at once: {report.most_open:,}. Preemptions: {metrics['vllm:num_preemptions_total']:,.0f}.")
    print(f"Choices that the server ended: {endings}.")
    print(f"Answers that matched an earlier one to the same question: {ledger.compared:,}.")


if __name__ == "__main__":
    main()
