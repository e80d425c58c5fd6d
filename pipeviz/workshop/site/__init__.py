"""`pipeviz site`: the course as static pages, which work from a folder or from any web host.

Every link is relative and names a file, and no page asks another host for anything.
"""

from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

from pipeviz.puzzles import LADDER
from pipeviz.schedules.named import RECIPES
from pipeviz.views.bundle import stylesheet
from pipeviz.workshop.site import lessons, manual, puzzles, schedules
from pipeviz.workshop.site.folder import Written, check_folder, write_folder
from pipeviz.workshop.site.pages import Files, Site
from pipeviz.workshop.site.prose import code_colours


def write_site(
    directory: Path,
    lesson_paths: Sequence[Path],
    *,
    solutions: bool,
    report: Callable[[str], None],
) -> Written:
    """Run these lessons and write the site. Files that are not the site's own are left alone."""
    directory = directory.expanduser()
    check_folder(directory)  # before the lessons take their minutes
    site = Site(
        {
            "lessons": lessons.entries(lesson_paths),
            "puzzles": puzzles.entries(),
            "schedules": schedules.entries(),
            "manual": manual.entries(),
        },
        solutions,
    )
    pages = (
        _front(site)
        | puzzles.pages(site)
        | schedules.pages(site)
        | manual.pages(site)
        | lessons.pages(site, lesson_paths, report)
    )
    return write_folder(directory, pages)


def _front(site: Site) -> Files:
    web = files(__name__) / "web"
    own_styles = (web / "site.css").read_text(encoding="utf-8")
    sketches = {
        RECIPES[name].title: schedules.named_sketch(name, 4, 6)
        for name in ("gpipe", "1f1b", "zb_h1")
    }
    return {
        "site.css": stylesheet() + code_colours() + own_styles,
        "site.js": (web / "site.js").read_bytes(),
        **site.page(
            "index.html",
            "front",
            "Pipeline parallelism, step by step",
            sketches=sketches,
            first_puzzle=puzzles.address(next(iter(LADDER))),
        ),
    }
