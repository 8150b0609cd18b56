import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def write(tmp_path):
    def write(source, name="train.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).lstrip().encode())
        return path

    return write


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter in the test's folder."""

    def python(*arguments, **options):
        options = {"input": "", "capture_output": True, "encoding": "utf-8", "timeout": 120, **options}
        return subprocess.run([sys.executable, *map(str, arguments)], cwd=tmp_path, **options)

    return python


@pytest.fixture(scope="package")
def server():
    if not hasattr(os, "fork"):
        pytest.skip("the commands run in forked processes")
    command = [sys.executable, str(Path(__file__).with_name("server.py"))]
    environment = {key: value for key, value in os.environ.items() if "COLOR" not in key}
    environment |= {"TERM": "xterm", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=environment) as process:
        yield process
        process.kill()  # Its input has no end while a fork of this process lives.


@pytest.fixture
def run(server, tmp_path, tmp_path_factory):
    """`whynan run --json report.json ...` in the test's folder, with torch imported already."""
    outputs = tmp_path_factory.mktemp("outputs")

    def run(*arguments, stderr=None, **environment):
        request = {
            "folder": tmp_path,
            "arguments": ["run", "--json", "report.json", *arguments],
            "stdout": outputs / "stdout",
            "stderr": stderr or outputs / "stderr",
            "environment": environment,
        }
        print(json.dumps(request, default=str), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        errors = "" if stderr else (outputs / "stderr").read_text()
        result = subprocess.CompletedProcess(arguments, status, (outputs / "stdout").read_text(), errors)
        assert (tmp_path / "report.json").exists(), errors
        result.report = json.loads((tmp_path / "report.json").read_text())
        result.findings = result.report["findings"]
        (tmp_path / "report.json").unlink()
        return result

    return run
