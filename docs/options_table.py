"""Rewrite the table in options.md from the options' declarations: python docs/options_table.py"""

from collections import defaultdict
from pathlib import Path

from shampoo_ref import methods

_FIRST = ("AdamWShampoo", "Shampoo", "FullMatrixAdaGrad", "SOAP")
ALGORITHMS = [*_FIRST, *sorted(set(methods.__all__) - {*_FIRST, "Method"})]
HEADER = "| option | algorithms | default | meaning | allowed values | may change |"


def table() -> str:
    meanings: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    for algorithm in ALGORITHMS:
        for name, found in getattr(methods, algorithm).declarations().items():
            changes = "yes" if found.traceable or not found.saved else "no"
            columns = f"`{found.default!r}`", found.doc, found.rule.allowed, changes
            meanings[name][columns].append(algorithm)
    rows = [
        f"| `{name}` | {'all' if len(users) == len(ALGORITHMS) else ', '.join(users)} | "
        f"{' | '.join(columns)} |"
        for name, of_name in meanings.items()
        for columns, users in of_name.items()
    ]
    return "\n".join([HEADER, "|---" * 6 + "|", *rows, ""])


if __name__ == "__main__":
    page = Path(__file__).with_name("options.md")
    page.write_text(page.read_text("utf-8").partition(HEADER)[0] + table(), "utf-8")
