"""Brings into the manual what lives outside docs/: the top-level pages, the codes' pages and the examples."""

from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
PAGES = "src/rankcall/diagnose/pages"
# Links are written to work in the repository, and moved here to where the files stand in the manual.
MOVES = {
    f"](../{PAGES}/": "](codes/",
    f"]({PAGES})": "](codes/index.md)",
    "](../examples/": "](examples/",
    "](docs/": "](",
}


def on_files(files, config):
    made = {"index.md": (ROOT / "README.md").read_text(), "codes/index.md": "# Finding codes\n\n"}
    made |= {name: (ROOT / name).read_text() for name in ("CONTRIBUTING.md", "CHANGELOG.md")}
    for page in sorted((ROOT / PAGES).glob("*.md")):
        made[f"codes/{page.name}"] = text = page.read_text()
        meaning = text.split("\n\n")[1].replace("\n", " ")
        made["codes/index.md"] += f"- [`{page.stem}`]({page.name}): {meaning}\n"
    for path in (ROOT / "examples").rglob("*.*"):
        if path.suffix != ".pyc":
            made[str(path.relative_to(ROOT))] = path.read_text()
    for name, content in made.items():
        files.append(File.generated(config, name, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, **_):
    for old, new in MOVES.items():
        markdown = markdown.replace(old, new)
    return markdown
