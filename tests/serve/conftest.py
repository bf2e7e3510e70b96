import pytest

from radixlib.serve import _server


@pytest.fixture(params=["relay", "plain"])
def either_path(request, monkeypatch):
    """For the tests of streams, which must pass whether or not the relay carries them."""
    if request.param == "plain":
        monkeypatch.setattr(_server, "default_threads", lambda: 0)
