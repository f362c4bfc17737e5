"""Copy the figure and the summary table of finished benchmarks into docs/baselines.md.

python benchmarks/publish.py results/paper results/suzuki ...
"""

import shutil
import sys
from pathlib import Path

from phidro.bench import write_report

PAGE = Path(__file__).parents[1] / "docs" / "baselines.md"

if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        if missing := write_report(folder).missing:
            sys.exit(f"{folder} lacks {len(missing)} runs; finish them first.")
        marker, figure = f"<!-- {folder.name} -->", f"figures/{folder.name}.png"
        before, _, after = PAGE.read_text("utf-8").split(marker)
        table = (folder / "summary.md").read_text("utf-8")
        PAGE.write_text(f"{before}{marker}\n\n{table}\n{marker}{after}", "utf-8")
        if figure in before + after:
            shutil.copy(folder / "regret.png", PAGE.parent / figure)
