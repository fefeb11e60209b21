"""What the commands on models show to people."""

from typing import Any

from opserve.graph.summary import Summary
from opserve.operators.shapes import show
from opserve.wire.calling import Results
from opserve_service.cli.output import print_table, printable

_VALUES_SHOWN = 5
_SUSPICIOUS = 1e-3  # of the largest output


def print_summary(summary: Summary) -> None:
    rows = []
    for node in summary.nodes:
        shapes = " ".join("?" if shape is None else show(shape) for shape in node.shapes)
        rows.append((node.name, node.op, shapes, node.parameters or None, node.flops or None))
    rows.append(("total", "", "", summary.parameters, summary.flops))
    print_table(["node", "operator", "shape", "parameters", "FLOPs"], rows)
    print()
    notes = {
        "inputs": summary.inputs,
        "outputs": summary.outputs,
        "constraints": summary.constraints,
        "missing operators": summary.missing_ops,
    }
    for title, items in notes.items():
        if items:
            print(printable(f"{title}: {', '.join(items)}"))


def print_results(results: Results) -> None:
    if results.profile is not None:
        times = [(row["node"], row["op"], row["kind"], 1e3 * row["seconds"]) for row in results.profile]
        times.append(("total", "", "", sum(row[-1] for row in times)))
        print_table(["node", "operator", "ran as", "ms"], times)
        print()
    rows = []
    for name, array in results.items():
        values = " ".join(map(str, array.ravel()[:_VALUES_SHOWN]))
        rows.append((name, array.dtype, array.shape, values + (" ..." if array.size > _VALUES_SHOWN else "")))
    print_table(["output", "dtype", "shape", "values"], rows)


def print_pass_report(report: dict[str, Any]) -> None:
    before, after = report["before"], report["after"]
    changes = [f"{before[kind]:,} -> {after[kind]:,} {kind}" for kind in ("nodes", "parameters")]
    if "verify" in report:
        changes.append(f"largest difference {report['verify']['max_difference']:.3g}")
    print(f"{report['pass']}: {', '.join(changes)}")
    for skip in report["skipped"]:
        print(printable(f"  left {skip['node']}: {skip['reason']}"))


def print_comparison(file: Any, comparison: dict[str, Any]) -> None:
    print(printable(f"wrote {file}"))
    if "not_compared" in comparison:
        print(printable(f"the two models were not compared: {comparison['not_compared']}"))
        return
    difference, magnitude = comparison["max_difference"], comparison["max_magnitude"]
    inputs = ", ".join(f"{name} {show(shape)}" for name, shape in comparison["shapes"].items())
    print(printable(f"compared both in opserve, on random {inputs}:"))
    print(f"the largest difference is {difference:.3g}, where the largest output is {magnitude:.3g}")
    if difference > _SUSPICIOUS * magnitude:
        print(
            "that is more than rounding explains; compare them on your own data before you rely on the file"
        )
