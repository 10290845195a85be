import cloudpickle
import pytest

from tests import scripted


@pytest.fixture(scope="module", autouse=True)
def sent_by_value(request):
    """As a script's classes are. A worker then need not import these modules and the trainer."""
    for module in scripted, request.module:
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in scripted, request.module:
        cloudpickle.unregister_pickle_by_value(module)
