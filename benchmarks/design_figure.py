"""Draw the figure of docs/design.md by running that page's own code: python -m benchmarks.design_figure."""

import re
from contextlib import chdir
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / "design.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)
    with chdir(DOCS / "figures"):
        exec("\n".join(blocks))
