import re
import tomllib

import pytest

import jaxgae
from jaxgae.api.environments import make_driver
from tests import test_docs
from tests.suites import using

PAGE = test_docs.ROOT / "docs/suites.md"
CONFIGS = re.findall(r"^```toml\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)


def test_the_adapter_for_another_library_trains():
    test_docs.run_examples(PAGE)


@pytest.mark.parametrize("text", CONFIGS, ids=lambda text: tomllib.loads(text)["env"]["id"])
def test_a_config_names_figures_that_its_environment_reports(text):
    config = jaxgae.Config.load(tomllib.loads(text), *using.SMALL)
    assert set(config.env.report) <= set(make_driver(config.env, None).spec.info)
