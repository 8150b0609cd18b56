"""whynan as a user gets it: built, installed outside the checkout, and run from there.

Nothing is downloaded. Each new environment borrows this one's torch, and no whynan along with it.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import whynan

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "GIT_"))}
PIP = ("-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile")


def call(*command, cwd, status=0):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def files_of(package):
    files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package).as_posix() for path in files}


class Installation:
    def __init__(self, folder, requirement):
        venv.create(folder, symlinks=os.name != "nt")
        paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
        self.folder, self.scripts, packages = folder, Path(paths["scripts"]), Path(paths["purelib"])
        self.package = packages / "whynan"
        # A folder named in a .pth file has its own .pth files ignored, an editable whynan's among them.
        borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
        (packages / "borrowed.pth").write_text("\n".join(borrowed))
        self.run("python", *PIP, "--ignore-installed", requirement)

    def run(self, program, *arguments, status=0):
        return call(self.scripts / program, *arguments, cwd=self.folder, status=status)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the project as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("a checkout")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built from the source distribution, so that it lacks whatever that one lacks."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("from wheel"), wheel)


@pytest.fixture(scope="module")
def from_git(checkout, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All of it"]):
        call(*git, *arguments, cwd=checkout)
    return Installation(tmp_path_factory.mktemp("from git"), f"git+{checkout.as_uri()}")


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_every_file_is_installed_and_the_command_works(source, request):
    installation = request.getfixturevalue(source)
    assert files_of(installation.package) == files_of(ROOT / "src" / "whynan") >= {"py.typed"}
    where = installation.run("python", "-c", "import whynan; print(whynan.__file__)").stdout
    assert Path(where.strip()).parent == installation.package
    assert installation.run("whynan", "--version").stdout == f"whynan {whynan.__version__}\n"
    assert "log" in installation.run("whynan", "explain", "domain").stdout


def test_the_wheel_holds_the_package_its_licence_and_its_entry_points(wheel):
    information = f"whynan-{whynan.__version__}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names, entry_points = archive.namelist(), archive.read(f"{information}/entry_points.txt").decode()
    assert {name.partition("/")[0] for name in names} == {"whynan", information}
    assert f"{information}/licenses/LICENSE" in names
    assert "[pytest11]" in entry_points and "[console_scripts]" in entry_points


def test_the_installed_command_blames_the_users_line_and_writes_its_page(from_wheel):
    script = from_wheel.folder / "train.py"
    script.write_text("import torch\ntorch.zeros(1, requires_grad=True).sqrt().backward()\n")
    from_wheel.run("whynan", "run", "--json", "report.json", "--html", "report.html", script, status=3)
    (finding,) = json.loads((from_wheel.folder / "report.json").read_text())["findings"]
    assert (finding["origin"]["file"], finding["origin"]["line"]) == (str(script), 2)
    assert finding["origin"].get("library") is None
    assert "singular-gradient" in (from_wheel.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import whynan; whynan.NonFiniteError, whynan.Finding"],
        ["-c", "import whynan.integrations.pytest_plugin"],
        ["-m", "whynan", "--help"],
        *(
            ["-m", "whynan", name, "--help"]
            for name in ("run", "fix", "replay", "show", "compare", "explain", "inspect")
        ),
    ],
    ids=lambda arguments: " ".join(arguments[1:]),
)
def test_torch_is_not_imported_before_it_is_needed(arguments, from_wheel):
    timings = from_wheel.run("python", "-X", "importtime", *arguments).stderr
    imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "whynan" in imported
    assert imported.isdisjoint({"torch", "numpy", "jinja2", "safetensors"})
