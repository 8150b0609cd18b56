"""A process that becomes another command has first ended as python would."""

import gzip


def test_the_program_is_finished_before_its_successor_starts(write, python, tmp_path):
    write("""
        import atexit, ctypes, gzip, os, signal, sys, threading, time
        from whynan.runner.succession import exec_at_the_end

        after = "import os, signal; print(os.getpid(), os.getcwd(), signal.alarm(0), os.environ['WHO'])"
        exec_at_the_end([sys.executable, "-c", after], os.getcwd(), {**os.environ, "WHO": "successor"})

        class Logger:
            def __init__(self):
                self.file, self.cycle = open("log.txt", "w"), self
            def __del__(self):
                print("finalized")

        logger, packed = Logger(), gzip.open("log.gz", "wt")
        logger.file.write("plain"), packed.write("packed")
        atexit.register(print, "atexit")
        threading.Timer(0.05, print, ["thread"]).start()
        ctypes.CDLL(None).printf(b"C\\n")
        signal.alarm(100)
        print(os.getpid())
        os.chdir("/")
    """)
    result = python("train.py")
    *rows, last = result.stdout.splitlines()
    (process,) = (row for row in rows if row.isdigit())
    assert (set(rows) - {process}, result.stderr) == ({"thread", "atexit", "finalized", "C"}, "")
    assert last == f"{process} {tmp_path} 0 successor"
    assert (tmp_path / "log.txt").read_text() == "plain"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"packed"
