"""Lets MkDocs build pages that are written to be read in the repository.

Each file outside docs/ that a page links to becomes a page of the site, under repository/.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"\]\((?!http|#)([^)#]+)")
OUTSIDE = "repository/"


def linked_path(source: str, target: str) -> str:
    """Returns where a link in the file `source` leads. Both that and the result are relative to the repository."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), target))


def site_path(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return OUTSIDE + (path if path.endswith(".md") else f"{path}.md")


def on_files(files, config):
    pages = [f"docs/{page.src_uri}" for page in files.documentation_pages()]
    linked = {linked_path(page, target) for page in pages for target in LINK.findall((ROOT / page).read_text("utf-8"))}
    for path in sorted(path for path in linked if not path.startswith("docs/")):
        text = (ROOT / path).read_text("utf-8")
        if not path.endswith(".md"):
            text = f"# {path}\n\n````{Path(path).suffix[1:]}\n{text}````\n"
        files.append(File.generated(config, site_path(path), content=text))
    return files


def on_page_markdown(markdown, page, config, files):
    here = page.file.src_uri
    if here.endswith(".py.md"):
        return markdown
    source = here.removeprefix(OUTSIDE) if here.startswith(OUTSIDE) else f"docs/{here}"

    def on_the_site(link):
        return "](" + posixpath.relpath(site_path(linked_path(source, link[1])), posixpath.dirname(here) or ".")

    # In a table, GitHub needs a bar in code to be escaped, and Python-Markdown would show the backslash.
    markdown = re.sub(r"`[^`\n]*`", lambda code: code[0].replace("\\|", "|"), markdown)
    return LINK.sub(on_the_site, markdown)
