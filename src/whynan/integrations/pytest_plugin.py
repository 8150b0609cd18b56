"""`pytest --whynan` and `@pytest.mark.whynan`: trace a test, and attach its findings to its report.

pytest loads this module wherever whynan is installed, so it imports nothing more until a test asks for it.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from torch import Tensor

    from whynan.session.inquiry import Inquiry

INQUIRY: pytest.StashKey[Inquiry] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("whynan")
    group.addoption(
        "--whynan", action="store_true", help="trace every test, and say where a NaN or Inf came from"
    )
    group.addoption(
        "--whynan-user-code",
        action="append",
        default=[],
        metavar="PKG",
        help="count this installed package as your own code (may be repeated)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "whynan: trace this test, and say where a NaN or Inf came from")


# Only the call is traced. A fixture may enter a dispatch mode of its own, and modes have to nest.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    __tracebackhide__ = True
    if not (item.config.getoption("whynan") or item.get_closest_marker("whynan")):
        return (yield)
    from whynan.session.inquiry import Inquiry
    from whynan.session.settings import Settings

    settings = Settings(user_code=tuple(item.config.getoption("whynan_user_code")))
    item.stash[INQUIRY] = inquiry = Inquiry(settings, known=dict(_tensors_given_to(item)))
    with inquiry:
        return (yield)


def _tensors_given_to(item: pytest.Item) -> Iterator[tuple[str, Tensor]]:
    import torch

    for name, value in getattr(item, "funcargs", {}).items():
        if isinstance(value, torch.Tensor):
            yield f"the fixture {name}", value
        elif isinstance(value, torch.nn.Module):
            for path, tensor in (*value.named_parameters(), *value.named_buffers()):
                yield f"{path} of the fixture {name}", tensor


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (inquiry := item.stash.get(INQUIRY, None)) is None:
        return report
    if report.when != "call":
        del item.stash[INQUIRY]  # pytest keeps its items to the end, and an inquiry holds tensors
        return report
    text = "\n\n".join(map(str, inquiry.findings))
    failure: Any = report.longrepr
    if report.failed:
        text = text or "whynan: found no NaN or Inf that matters"
        if hasattr(
            failure, "addsection"
        ):  # part of the failure, so it reaches JUnit XML and any --show-capture
            failure.addsection("whynan", text)
            return report
    if text:
        report.sections.append(("whynan", text))
    return report
