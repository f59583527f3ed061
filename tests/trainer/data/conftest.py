import pytest


@pytest.fixture
def cloud(gcs):
    gcs.create_bucket("corpora")
    return gcs
