import re
import runpy

import pytest

from actorlearner.config.schema import OPTIONS, flag
from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_option_reference_is_current():
    written = runpy.run_path(ROOT / "docs" / "write_options.py")["page"]()
    assert (ROOT / "docs" / "options.md").read_text() == written, "run `python docs/write_options.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_flags_exist(page):
    text = page.read_text()
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", text)):
        assert (path := page.parent / target if target else page).exists(), target
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", path.read_text())
            ]
    scripts = [*ROOT.glob("actorlearner/cli/*.py"), *ROOT.glob("bench/*.py"), *ROOT.glob("examples/*.py")]
    known = {name for script in scripts for name in re.findall(r'"(--[a-z-]+)"', script.read_text())}
    known |= {flag(prefix + name) for name in OPTIONS for prefix in ("", "no_")}
    assert set(re.findall(r"--[a-z][a-z-]+", text)) <= known | {"--no-", "--logdir", "--nproc-per-node", "--signal"}
