"""python -m benchmarks NAME prints one JSON object. A ratio above 1 means that Covey is better."""

import argparse
import importlib
import json

NAMES = (
    *("simulation", "round", "aggregation", "secure-sum", "redaction", "recorder", "reading"),
    *("validation", "runtime", "rollout", "ledger", "console", "backup"),
    *("crowd", "idle", "events", "replay", "sentences", "refinement"),  # these have no peer
    "withdrawal",  # nor has this
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--json", action="store_true", help="the output is JSON in any case")
    arguments = parser.parse_args()
    benchmark = importlib.import_module(f"benchmarks.{arguments.name.replace('-', '_')}")
    print(json.dumps(benchmark.compare(quick=arguments.quick)))
