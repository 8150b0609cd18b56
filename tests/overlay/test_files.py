"""Under an overlay, Python's file functions behave as they do for real, and the user's files stay."""

import os
import sqlite3
import tempfile
from pathlib import Path

import pytest
from overlaid_runs import assert_same_as_for_real, make_project, run_overlaid, snapshot

SCRIPTS = {
    "every mode": """
        for mode in "w", "a", "x", "r+", "w+", "a+":
            for name in "last.pt", f"new{mode}", "runs", "absent/x", "last.pt/x", "new/", "":
                def write():
                    with open(name, mode) as file:
                        return file.write(mode), file.name
                attempt(write)
                attempt(Path(name).read_text)
        attempt(lambda: io.open("notes.txt", "ab", 0, None, None, None, True, None).write(b"io"))
        attempt(lambda: io.FileIO("runs/best.pt", "r+").write(b"raw"))
        print(isinstance(open("notes.txt", "rb", 0), io.FileIO))
        class Mine(io.FileIO):
            opener = open
        attempt(lambda: Mine("runs/old/a.pt", "w").write(b"subclass"))
        attempt(lambda: Mine("notes.txt").opener("notes.txt").read())
        os.write(os.open("runs/old/logs/log.txt", os.O_WRONLY), b"os")
        os.close(os.open("made", os.O_RDONLY | os.O_CREAT, 0o600))
        attempt(os.open, "dangling", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        attempt(os.open, "link.pt", os.O_WRONLY | os.O_NOFOLLOW)
    """,
    "pathlib": """
        Path("a/b").mkdir(parents=True)
        Path("a/b/c").write_text("c")
        Path("notes.txt").touch()
        Path("last.pt").replace("a/last.pt")
        Path("runs/best.pt").unlink()
        Path("empty").rmdir()
        print(sorted(Path().rglob("*.pt")), sorted(glob.glob("**/*.pt", recursive=True)))
        print(Path("last.pt").exists(), Path("a/last.pt").stat().st_size, Path("latest/../../a").resolve())
    """,
    "metadata": """
        os.truncate("last.pt", 3)
        os.chmod("notes.txt", 0o600)
        os.chmod("runs", 0o700)
        os.utime("runs/best.pt", (1, 2))
        os.utime("empty", (3, 4))
        os.fchmod(os.open("runs/old/a.pt", os.O_RDONLY), 0o640)
        os.utime(os.open("runs/old/logs/log.txt", os.O_RDONLY), (5, 6))
        os.chown("link.pt", os.getuid(), os.getgid())
        print([os.path.getmtime(name) for name in ("runs/best.pt", "empty", "runs/old/logs/log.txt")])
        os.mkdir("new")
        print(shutil.disk_usage("new").total > 0, os.access("new", os.W_OK), os.access("absent", os.F_OK))
    """,
    "links": """
        Path("link.pt").write_text("through a link")
        Path("latest/a.pt").write_text("through a linked folder")
        Path("dangling").write_text("made through a link")
        os.link("notes.txt", "hard")
        Path("hard").write_text("through a hard link")
        os.symlink(os.path.abspath("runs/best.pt"), "best")
        Path("best").write_text("through a new link")
        os.remove("latest")
        os.symlink("loop", "loop")
        attempt(open, "loop", "w")
        os.remove("loop")
        with tempfile.TemporaryDirectory() as temp:
            os.symlink(os.path.abspath("runs"), f"{temp}/runs")
            Path(temp, "runs/old/logs/log.txt").write_text("through a temporary link")
    """,
    "shutil": """
        shutil.copy("notes.txt", "last.pt")
        shutil.copy2("last.pt", "runs")
        shutil.copytree("runs", "backup", symlinks=True)
        shutil.move("runs/old", "empty")
        shutil.rmtree("empty/old/logs")
        shutil.rmtree("runs", dir_fd=os.open(".", os.O_RDONLY))
        os.makedirs("runs/old")
        for kind in "zip", "gztar", "bztar":
            shutil.unpack_archive(archive := shutil.make_archive("packed", kind, "backup"), kind)
            os.remove(archive)
        print(shutil.rmtree.avoids_symlink_attacks, os.stat in os.supports_dir_fd)
    """,
    "temporary files": """
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write("beside it")
        os.replace(file.name, "last.pt")
        with tempfile.NamedTemporaryFile(dir="runs") as file, tempfile.TemporaryFile(dir="runs"):
            print(len(os.listdir("runs")))
        with tempfile.TemporaryDirectory(dir=".") as temp:
            Path(temp, "x").write_text("x")
        with tempfile.TemporaryDirectory() as temp:
            Path(temp, "x").write_text("from the temporary folder")
            shutil.move(f"{temp}/x", "notes.txt")
            shutil.move("runs", temp)
            print(Path(temp, "runs/old/a.pt").read_text(), sorted(os.listdir(f"{temp}/runs")))
    """,
    "rotation": """
        import logging.handlers
        for step in range(4):
            os.rename("last.pt", f"step{step}.pt")
            Path("last.tmp").write_text(str(step))
            os.replace("last.tmp", "last.pt")
            for old in sorted(glob.glob("step*.pt"))[1:-1]:
                os.remove(old)
        logger = logging.getLogger()
        logger.addHandler(logging.FileHandler("runs/old/logs/log.txt"))
        logger.addHandler(logging.handlers.RotatingFileHandler("notes.txt", maxBytes=30, backupCount=2))
        for step in range(9):
            logger.error("step %d", step)
    """,
    "working folder": """
        top = os.getcwd()
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        Path("here").write_text(os.getcwd().removeprefix(top))
        Path("../../last.pt").write_text("from below")
        os.rename("../../runs", "../moved")
        os.chdir("../moved/old")
        print(os.getcwd(), os.getcwdb(), sorted(os.listdir()), os.path.abspath("a.pt"))
        os.remove("a.pt")
        os.chdir(top)
    """,
    "bytes": """
        open(b"last.pt", "w").write("bytes")
        os.mkdir(b"caf\\xc3\\xa9")
        os.rename(b"notes.txt", b"caf\\xc3\\xa9/notes.txt")
        print(sorted(os.listdir(b".")), os.readlink(b"latest"))
        with os.scandir(b"runs") as entries:
            print(sorted((e.path, e.is_dir(), isinstance(e, os.DirEntry)) for e in entries))
        attempt(os.remove, b"absent")
        attempt(os.rename, src=Path("absent"), dst="other")
    """,
    "generated module": """
        import importlib
        os.mkdir("generated")
        Path("generated/__init__.py").write_text("VALUE = 1")
        importlib.invalidate_caches()
        import generated
        print(generated.VALUE, generated.__file__)
    """,
    "sqlite": """
        import sqlite3
        for connect in sqlite3.connect, sqlite3.dbapi2.connect, sqlite3.Connection:
            with connect("runs/study.db") as database:
                database.execute("create table if not exists t (x)")
                database.execute("insert into t values (1)")
            print(isinstance(database, sqlite3.Connection))
        print(sqlite3.connect("file:runs/study.db?mode=ro", uri=True).execute("select * from t").fetchall())
        print(sqlite3.connect(":memory:").execute("select 1").fetchall())
        try:
            sqlite3.connect("absent/study.db")
        except sqlite3.OperationalError as error:
            print(error)
        os.remove("runs/study.db")
    """,
    "devices and pipes": """
        import threading
        open(os.devnull, "w").write("nothing")
        with open("/dev/stdout", "w") as out:
            out.write("to a pipe\\n")
        print(len(open("/dev/urandom", "rb").read(4)))
        os.mkfifo("pipe")
        threading.Thread(target=lambda: Path("pipe").write_text("through a named pipe")).start()
        print(Path("pipe").read_text())
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_sees_what_it_would_for_real(project, name):
    assert_same_as_for_real(project, f"{SCRIPTS[name]}\n        show_tree()")


def test_random_changes_have_the_results_and_errors_that_they_would_for_real(tmp_path):
    for index in range(60):
        make_project(tmp_path / str(index))
    source = """
        import random
        NAMES = ["runs", "old", "logs", "latest", "empty", "last.pt", "a.pt", "link.pt", "dangling", "new"]
        KNOWN = ["runs/old", "runs/old/logs", "runs/old/a.pt", "runs/best.pt", "latest/logs"]
        def path():
            names = [random.choice(NAMES + KNOWN), *random.choices(NAMES, k=random.choice([0, 0, 1]))]
            return "/".join(names)
        def write(mode):
            with open(path(), mode) as file:
                file.write(str(step))
        ACTIONS = [
            lambda: write("w"), lambda: write("a"), lambda: write("x"), lambda: write("r+"),
            lambda: os.rename(path(), path()), lambda: os.rename(path(), path()),
            lambda: os.mkdir(path()), lambda: os.rmdir(path()), lambda: os.remove(path()),
            lambda: shutil.rmtree(path()), lambda: os.truncate(path(), 2),
            lambda: sorted(os.listdir(path())), lambda: Path(path()).read_text(),
            lambda: os.symlink(os.path.abspath("runs/best.pt"), path()),
        ]
        for seed in range(60):
            random.seed(seed)
            os.chdir(str(seed))
            for step in range(80):
                try:
                    print(seed, step, random.choice(ACTIONS)())
                except OSError:
                    print(seed, step, "refused")
            for folder, folders, files in os.walk("."):
                folders.sort()
                for name in sorted(files):
                    attempt(lambda: (folder, name, Path(folder, name).read_text()))
            os.chdir("..")
    """
    assert_same_as_for_real(tmp_path.resolve(), source)


def test_each_overlay_starts_from_the_users_files(project):
    source = """
        open("notes.txt", "a").write("more")
        print(open("notes.txt").read(), os.listdir("empty"))
        os.mkdir("empty/x")
    """
    assert {run_overlaid(project, source) for _ in range(2)} == {"the user's notes.txt\nmore []\n"}


def test_an_import_leaves_no_bytecode(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (project / "helper.py").write_text("print('imported')")
    assert run_overlaid(project, "import helper") == "imported\n"


def test_a_database_keeps_the_transactions_that_are_still_in_its_log(project):
    live = sqlite3.connect(project / "study.db", isolation_level=None)
    live.executescript("pragma journal_mode=wal; create table t (x); insert into t values (1)")
    source = """
        import sqlite3
        print(sqlite3.connect("file:study.db?mode=ro", uri=True).execute("select * from t").fetchall())
        database = sqlite3.connect(Path("study.db"))
        database.executescript("insert into t values (2)")
        print(database.execute("select * from t").fetchall())
    """
    assert run_overlaid(project, source) == "[(1,)]\n[(1,), (2,)]\n"
    live.close()


@pytest.mark.parametrize("parent", [tempfile.gettempdir(), "/dev/shm"])
def test_files_in_a_shared_temporary_folder_are_the_users_too(project, parent):
    if not os.path.isdir(parent):
        pytest.skip(f"there is no {parent}")
    with tempfile.TemporaryDirectory(dir=parent) as name:
        Path(name, "last.pt").write_text("old")
        before = snapshot(Path(name))
        source = f"""
            path = Path({name!r}, "last.pt")
            path.write_text(path.read_text() + " new")
            print(path.read_text(), tempfile.gettempdir())
        """
        assert run_overlaid(project, source) == f"old new {tempfile.gettempdir()}\n"
        assert snapshot(Path(name)) == before


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
def test_the_kernels_links_lead_into_the_overlay(project):
    source = """
        Path("/proc/self/cwd/last.pt").write_text("cwd")
        Path(f"/dev/fd/{os.open('notes.txt', os.O_RDONLY)}").write_text("fd")
        show_tree()
    """
    assert_same_as_for_real(project, source)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_what_the_user_may_not_change_is_refused(project):
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        Path(name, "theirs").write_text("root's")
        source = f"""
            for folder, _, files in os.walk(os.environ["WHYNAN_OVERLAY"]):
                for path in folder, *(os.path.join(folder, file) for file in files):
                    os.chown(path, 1000, 1000)
            os.chdir({name!r})
            os.setuid(1000)
            attempt(open, "theirs", "w")
            attempt(os.mkdir, "new")
            attempt(os.remove, "theirs")
        """
        assert run_overlaid(project, source).count("PermissionError 13") == 3
