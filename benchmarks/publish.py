"""Copy the figure and the summary table of finished benchmarks into docs/baselines.md.

python -m benchmarks.publish results/paper results/suzuki ...
"""

import shutil
import sys
from pathlib import Path

from phidro.bench import write_report
from phidro.bench.tables import as_markdown

PAGE = Path(__file__).parents[1] / "docs" / "baselines.md"

if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        if missing := (report := write_report(folder)).missing:
            sys.exit(f"{folder} lacks {len(missing)} runs; finish them first.")
        marker, figure = f"<!-- {folder.name} -->", f"figures/{folder.name}.png"
        before, _, after = PAGE.read_text("utf-8").split(marker)
        tables = [report.table, report.overall] if report.table["problem"].nunique() > 1 else [report.table]
        table = "\n".join(map(as_markdown, tables))
        PAGE.write_text(f"{before}{marker}\n\n{table}\n{marker}{after}", "utf-8")
        if figure in before + after:
            shutil.copy(folder / "regret.png", PAGE.parent / figure)
