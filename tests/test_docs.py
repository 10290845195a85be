import re
from pathlib import Path

import pytest

import jaxgae
from jaxgae.config.messages import all_keys

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_config_reference_lists_every_key():
    listed = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/config.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(all_keys(jaxgae.Config))


def test_the_api_reference_lists_every_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in jaxgae.__all__ if not re.search(rf"`{name}\b", text)] == []
