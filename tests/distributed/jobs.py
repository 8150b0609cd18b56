"""Running jobs of several ranks, and reading what came of them."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import whynan

HERE = Path(__file__).parent
WHYNAN = str(Path(whynan.__file__).with_name("__main__.py"))
ENVIRONMENT = {
    **os.environ,
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")]),
    "PYTHONUNBUFFERED": "1",
}


@dataclass
class Outcome:
    folder: Path
    status: object
    stdout: str
    stderr: str

    @property
    def report(self):
        assert (self.folder / "report.json").exists(), self.stderr
        return json.loads((self.folder / "report.json").read_text())

    @property
    def reports_printed(self):
        return sum(line.startswith("whynan: ") and line.endswith("]") for line in self.stderr.splitlines())

    def results(self, name):
        """What each rank saved under `name`, in the order of the ranks."""
        paths = sorted(self.folder.glob(f"{name}.*.json"))
        assert paths, self.stderr
        return [json.loads(path.read_text()) for path in paths]


def traced(script, *arguments, options=()):
    return [WHYNAN, "run", "--json", "report.json", *options, *plain(script, *arguments)]


def plain(script, *arguments):
    return [str(HERE / script), *map(str, arguments)]


def run_jobs(root, jobs):
    """Run each of `{name: (ranks, command)}` under torchrun, and return `{name: outcome}`."""
    folders = {name: root / str(index) for index, name in enumerate(jobs)}
    for name, (ranks, command) in jobs.items():
        folders[name].mkdir()
        (folders[name] / "arguments").write_text(json.dumps([f"--nproc-per-node={ranks}", *command]))
    subprocess.run([sys.executable, *plain("launcher.py", *folders.values())], env=ENVIRONMENT, check=True)
    return {
        name: Outcome(
            folder,
            json.loads((folder / "status").read_text()),
            (folder / "stdout").read_text(),
            (folder / "stderr").read_text(),
        )
        for name, folder in folders.items()
    }


def line_of(marker, script="training.py"):
    """The number of the line that ends in the comment `marker`."""
    lines = (HERE / script).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))
    return number
