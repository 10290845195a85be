import inspect
import re
import traceback
from pathlib import Path

import pytest

import jaxgae
from jaxgae.api import defaults, environments, limits
from jaxgae.config.fields import all_keys
from tests.toys import BRIEF_LIMITS, BRIEF_TUTORIAL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


# tests/suites runs the page that needs other libraries.
RUNNABLE = [page for page in PAGES if examples(page) and page.name != "suites.md"]


def assert_says(printed, answer):
    """A number holds to its last digit, or after "close to" within 5%. Words are as printed."""
    number = r"(?<![\w.])-?\d+\.?\d*(?:e[-+]\d+)?"
    found, stated = re.findall(number, printed), re.findall(number, answer)
    assert len(found) == len(stated), (printed, answer)
    for value, text in zip(found, stated, strict=True):
        decimals = len(text.partition(".")[2]) or 6
        slack = {"rel": 0.05} if answer.startswith("close to") else {"abs": 10.0**-decimals}
        assert float(value) == pytest.approx(float(text), **slack), (printed, answer)
    words = set(re.findall(r"[A-Za-z_]{2,}", answer)) - {"close", "to", "and"}
    assert all(word in printed for word in words), (printed, answer)


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # It leaves its sizes to the defaults, and gets simulators.md's.
        monkeypatch.setattr(defaults, "_SIMULATOR_STEPS", 32_768)
        monkeypatch.setattr(environments, "_MOST_SIMULATORS", 4)
    if page.name == "tutorial.md":
        for module, constants in BRIEF_LIMITS.items():
            for name, least in constants.items():
                monkeypatch.setattr(f"jaxgae.api.{module}.{name}", least)
    run_examples(page)


def run_examples(page):
    code = "\n".join(examples(page)).replace(*BRIEF_TUTORIAL)

    def checked_print(*values):
        line = code.splitlines()[inspect.currentframe().f_back.f_lineno - 1]
        assert "  # " in line, f"state the answer of {line}"
        assert_says(" ".join(map(str, values)), line.partition("  # ")[2])

    exec(compile(code, page.name, "exec"), {"__name__": __name__, "print": checked_print})


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text("utf-8").partition("## Manual")[2]
    assert sorted(re.findall(r"docs/(\w+\.md)", table)) == [page.name for page in PAGES[1:]]


def test_the_pages_that_the_source_names_exist():
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("jaxgae/**/*.py"))
    named = set(re.findall(r"docs/(\w+\.md)", source))
    assert named
    assert named <= {page.name for page in PAGES}


def test_the_config_reference_lists_every_key():
    reference = (ROOT / "docs/config.md").read_text("utf-8").partition("## Limits")[0]
    listed = re.findall(r"^\| `([\w.]+)` \|", reference, re.M)
    assert sorted(listed) == sorted(all_keys(jaxgae.Config))


def test_the_api_reference_lists_every_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in jaxgae.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.slow
def test_the_architecture_pages_route_is_the_real_one():
    package, stack = Path(jaxgae.__file__).parent, []

    def loss(minibatch):
        stack.extend(Path(frame.filename) for frame in traceback.extract_stack())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jaxgae.train(
            jaxgae.Config.load("job_selection", "total_steps=512", "max_devices=1"), loss=loss
        )
    ours = [file.relative_to(package).as_posix() for file in stack if file.is_relative_to(package)]
    listed = re.findall(
        r"^\| `(\S+\.py)` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
    )
    assert [*dict.fromkeys(ours), "learners/ppo/loss.py"] == listed


def test_the_config_reference_states_the_limits():
    text = (ROOT / "docs/config.md").read_text("utf-8")
    largest = [value for name, value in vars(limits).items() if name.startswith("MOST_")]
    assert [f"{limit:,}" for limit in largest] == re.findall(r"\| ([\d,]+) \|$", text, re.M)
