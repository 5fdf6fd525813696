from functools import cache

import pytest

from exporters import suite, weights
from exporters.export import export_model
from tests.exporters.small import SMALL


@pytest.fixture(scope="session")
def small():
    """The shrunken FP32 source of a network, with the weights that `exported` gives it."""
    return cache(lambda name: weights.seeded(suite.skeleton(name, SMALL[name]), seed=0))


@pytest.fixture(scope="session")
def suite_repo(tmp_path_factory):
    return tmp_path_factory.mktemp("suite")


@pytest.fixture(scope="session")
def exported(suite_repo):
    """The folder of a shrunken variant, exported on first use."""

    def export(name, runtime="onnx", precision="fp32"):
        options = {"runtime": runtime, "precision": precision, "settings": SMALL[name]}
        return suite_repo / export_model(name, repo=suite_repo, **options)

    return export
