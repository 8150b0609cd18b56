import os
import runpy
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def release_server():
    if not hasattr(os, "fork"):
        pytest.skip("the programs run in forked processes")
    server = runpy.run_path(str(Path(__file__).with_name("server.py")))["Server"]()
    yield server
    server.close()


@pytest.fixture
def python(release_server, tmp_path):
    """Run `python ARGUMENTS` in the test's folder, and require an exit status."""

    def python(*arguments, status=0, stdin=""):
        result = release_server.run(tmp_path, *arguments, stdin=stdin)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return python


@pytest.fixture
def whynan(python):
    """Run `whynan ARGUMENTS` in the test's folder, and require an exit status."""
    return lambda *arguments, **options: python("-m", "whynan", *arguments, **options)


@pytest.fixture
def project(tmp_path):
    """The test's folder, holding the scripts that the saved reports came from and an installed library."""
    shutil.copytree(Path(__file__).with_name("saved") / "scripts", tmp_path, dirs_exist_ok=True)
    return tmp_path
