import os

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")  # The peers read these when they are imported.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRETTO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
