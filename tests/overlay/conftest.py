import pytest
from overlaid_runs import make_project


@pytest.fixture
def project(tmp_path):
    """A user's folder. Like any `tmp_path`, it lies inside the system's temporary folder."""
    return make_project(tmp_path.resolve() / "project")
