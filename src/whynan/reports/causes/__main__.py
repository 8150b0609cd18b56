"""Write the pages of the causes into a folder, as Markdown."""

import argparse
from pathlib import Path

from whynan.reports.causes import documents

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m whynan.reports.causes", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in documents().items():
        (folder / name).write_text(text, encoding="utf-8")
