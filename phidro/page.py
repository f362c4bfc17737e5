"""The files of a recommendation: its plots, and one self-contained page for a colleague."""

import base64
import io
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from phidro import __version__, plots
from phidro.campaign.advice import Advice
from phidro.campaign.appending import replace_file
from phidro.campaign.summary import sections, what_was_read
from phidro.progress import stage


def write_files(advice: Advice, plot: Path | None, page: Path | None, source: str) -> None:
    """Write the overview, the page, or both. ``source`` names the files that the advice is from."""
    overview, contents = plots.overview(advice.optimizer, advice.fixed, advice.choices), {}
    stage("Drawing")
    if plot:
        contents[plot] = _saved(overview, plot.suffix[1:].lower())
    if page:
        contents[page] = _html(advice, overview, source).encode(errors="replace")
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content)


def _html(advice: Advice, overview: Figure, source: str) -> str:
    optimizer = advice.optimizer
    figures = {
        "overview": overview,
        "predictions": plots.predictions(optimizer),
        "importance": plots.importance(optimizer),
    }
    environment = jinja2.Environment(loader=jinja2.PackageLoader("phidro", "."), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        outcomes=", ".join(optimizer.state().history.wanted),
        source=source,
        version=__version__,
        counts=what_was_read(optimizer, advice.sheet),
        sections=sections(advice),
        images={name: base64.b64encode(_saved(figure, "png")).decode() for name, figure in figures.items()},
    )


def _saved(figure: Figure, kind: str) -> bytes:
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()
