"""A MkDocs hook that lays the site out as the repository is, so that one link serves both.

MkDocs sees only `docs/`, and would call a link to `../examples/swiglu.py` broken. Here each page
keeps its path from the repository's root, and each source file or folder that a page links to
becomes a page too. MkDocs then checks those links as it does any other.
"""

import itertools
import logging
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page as RenderedPage

ROOT = Path(__file__).resolve().parents[2]
LINK = re.compile(r"\]\(([^)#:\s]+)[)#]")
LANGUAGES = {".py": "python", ".h": "cpp", ".cpp": "cpp", ".c": "c", ".td": "cpp", ".json": "json"}
# A tutorial's prose is in comments, in cells as Jupyter and most editors know them.
PROSE, CODE = "# %% [markdown]", "# %%"


class Page(File):
    """A page that is made from the file or folder at `path`."""

    def __init__(self, path: str, text: str, config: MkDocsConfig) -> None:
        super().__init__(
            path,
            src_dir=None,
            dest_dir=config.site_dir,
            use_directory_urls=False,
            dest_uri=f"{path}.html",
            inclusion=InclusionLevel.NOT_IN_NAV,
        )
        self.content_string = text

    def is_documentation_page(self) -> bool:
        return True

    def is_static_page(self) -> bool:
        return False

    def is_media_file(self) -> bool:
        return False


def fenced(code: str, language: str) -> str:
    return f"``````{language}\n{code.strip(chr(10))}\n``````\n"


def tutorial(source: str) -> str:
    """The cells of a tutorial, with its comments as prose."""
    _docstring, *cells = re.split(rf"^({re.escape(PROSE)}|{CODE})\n", source, flags=re.MULTILINE)
    return "\n".join(
        re.sub(r"(?m)^# ?", "", text) if marker == PROSE else fenced(text, "python")
        for marker, text in zip(cells[::2], cells[1::2], strict=True)
    )


def render(path: str) -> str:
    """The Markdown for a source file or a folder."""
    found = ROOT / path
    if found.is_dir():
        names = sorted(entry.name for entry in found.iterdir() if entry.name != "__pycache__")
        body = "".join(f"- [`{name}`]({found.name}/{name})\n" for name in names)
    elif b"\0" in (content := found.read_bytes()):
        body = f"A binary file of {len(content)} bytes."
    elif path.startswith("examples/") and PROSE in content.decode():
        return tutorial(content.decode())
    else:
        body = fenced(content.decode(), LANGUAGES.get(found.suffix, "text"))
    return f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n{body}"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    from_theme = [file for file in files if file.src_dir != config.docs_dir]
    manual = [f"docs/{file.src_uri}" for file in files if file.src_dir == config.docs_dir]
    site = {
        path: File(path, str(ROOT), config.site_dir, use_directory_urls=False)
        for path in ("README.md", "CONTRIBUTING.md", "examples/README.md", *manual)
    }
    unread = [file for file in site.values() if file.is_documentation_page()]
    while unread:
        page = unread.pop()
        for link in LINK.findall(page.content_string):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), link))
            if path not in site and not path.startswith("..") and (ROOT / path).exists():
                site[path] = Page(path, render(path), config)
                unread.append(site[path])
    return Files(itertools.chain(from_theme, site.values()))


def on_page_markdown(markdown: str, **_: object) -> str:
    """GitHub needs a bar escaped even in a table's code, where MkDocs would show the backslash."""

    def unescape(row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    return re.sub(r"(?m)^\|.*\|$", unescape, markdown)


def on_page_content(html: str, page: RenderedPage, **_: object) -> None:
    """A fence that GitHub takes and MkDocs does not would turn the rest of a page inside out."""
    if page.file.src_uri.endswith(".md") and re.search(r"```|\|---\|", html):
        logging.getLogger("mkdocs.pages").warning("%s has a raw fence or table", page.file.src_uri)
