"""Write coating.csv, a synthetic campaign on a made-up paint: epoxy sticks best until the air is damp."""

import math
import random
from pathlib import Path

from phidro import Study

# Each resin's best adhesion, and the share of it that is lost in the dampest air and on galvanised steel.
RESINS = {"epoxy": (16.5, 0.9, 0.5), "urethane": (9.6, 0.12, 0.05), "acrylic": (7.5, 0.05, 0.05)}


def adhesion(row: dict) -> float:
    """Return the adhesion in MPa, without noise."""
    best, to_damp, to_zinc = RESINS[row["resin"]]
    mixture = math.exp(-(((row["hardener"] - 18) / 18) ** 2) - ((row["thinner"] - 8) / 22) ** 2)
    damp = ((row["humidity"] - 20) / 75) ** 3
    return best * mixture * (1 - to_damp * damp) * (1 - to_zinc * (row["surface"] == "galvanised"))


def main() -> None:
    """Run a design of 60. Paint with over 27% hardener sets in the pot, and the last two panels are still wet."""
    here, chance = Path(__file__).parent, random.Random(0)
    optimizer = Study.load(here / "coating.yaml").optimizer()
    design = [
        {name: value if name == "resin" else math.floor(10 * value) / 10 for name, value in planned.items()}
        for planned in optimizer.ask(60)
    ]
    for row in design[:-2]:
        row["surface"] = chance.choices(["steel", "aluminium", "galvanised"], [5, 3, 2])[0]
        row["humidity"] = round(chance.triangular(25, 95, 55))
        measured = round(adhesion(row) + chance.gauss(0, 0.2), 1)
        optimizer.tell(row | {"adhesion": "failed" if row["hardener"] > 27 else measured})
    optimizer.tell(row | {"adhesion": None} for row in design[-2:])
    table = optimizer.history.to_csv(index=False, float_format="%g", lineterminator="\n")
    (here / "coating.csv").write_text(f"Synthetic data made by coating.py\n{table}", encoding="utf-8")


if __name__ == "__main__":
    main()
