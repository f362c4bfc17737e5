"""Real data sets, downloaded on first use and checked by hash."""

import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pooch

_HOST = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class DataFile:
    """A CSV file at a fixed address."""

    url: str
    sha256: str

    def read(self) -> pd.DataFrame:
        """Return the table, from ``PHIDRO_DATA_DIR`` if that is set and otherwise from the user's cache."""
        folder = Path(os.environ.get("PHIDRO_DATA_DIR") or pooch.os_cache("phidro")).expanduser()
        path = folder / self.url.rpartition("/")[2]
        if not path.exists():
            try:
                pooch.retrieve(self.url, self.sha256, fname=path.name, path=folder)
            except (OSError, ValueError) as error:
                cause = "its hash was wrong" if isinstance(error, ValueError) else type(error).__name__
                raise OSError(f"Could not download {self.url} ({cause}). Save that file as {path}.") from error
        elif pooch.file_hash(str(path)) != self.sha256:
            raise OSError(f"{path} is not the expected file. Move it away, or replace it with {self.url}.")
        return pd.read_csv(path)


SUZUKI = DataFile(
    f"{_HOST}/b-shields/edbo/9b41eac3f6d9e520547702fd5b0c7ef6441625a4/experiments/data/suzuki/experiment_index.csv",
    "cc1abd59e4f5f8f87721155bbdde7c6dcf95ff14d66484ca9e71c17c001c9768",
)
WIND = DataFile(
    f"{_HOST}/DrafProject/draf/949c3d22836d4df01ec582c37034ef5bfc920f23/draf/data/wind/2019_wind_kelmarsh2.csv",
    "d847ec35533919753e577c9cbe83185a05f41fc6352a3d354056c36e9ce182b4",
)
RESTAURANT = DataFile(
    f"{_HOST}/d3group/ddop/fad8f7f319ad1afb96fe7962cd146cb423d178be/ddop/datasets/data/yaz_target.csv",
    "961f9202379aacb941ccc480a9ca33d56682646518a70a78e6bdf361e306b657",
)
