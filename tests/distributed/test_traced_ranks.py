"""`whynan run` under torchrun."""

import pytest
from distributed.jobs import line_of, plain, run_jobs, traced

# The wrapper, how many ranks there are, the fault, and the rank that has it.
FAILURES = [
    ("ddp", 2, "data", 1),
    ("ddp", 4, "forward", 2),
    ("ddp", 2, "backward", 0),
    ("ddp", 4, "backward", 3),
    ("ddp", 2, "optimizer", 1),
    ("ddp", 2, "exception", 1),
    ("fsdp", 2, "forward", 0),
    ("fsdp", 4, "backward", 1),
    ("fsdp", 2, "shard", 1),
    ("fsdp", 4, "optimizer", 3),
    ("hsdp", 4, "shard", 3),
    ("by hand", 2, "backward", 1),
    ("compressed", 2, "cast", 1),
]
LINES = {"exception": "forward"}
PHASES = {"exception": "forward", "shard": "backward", "cast": "backward"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    jobs = {case: (case[1], traced("training.py", case[0], *case[2:])) for case in FAILURES}
    for wrapper in ("ddp", "fsdp"):
        jobs["healthy", wrapper] = (2, traced("training.py", wrapper))
        jobs["plain", wrapper] = (2, plain("training.py", wrapper))
    jobs["everywhere"] = (4, traced("training.py", "ddp", "forward", "all"))
    jobs["crash"] = (2, traced("training.py", "ddp", "crash", 1))
    jobs["warn"] = (4, traced("training.py", "ddp", "backward", 2, options=["--on-failure", "warn"]))
    jobs["killed"] = (2, traced("killed.py", options=["--on-failure", "warn"]))
    jobs["slow"] = (2, traced("killed.py", "slow", options=["--on-failure", "warn"]))
    jobs["collectives"] = (2, plain("exchanges.py"))
    return run_jobs(tmp_path_factory.mktemp("jobs"), jobs)


@pytest.mark.parametrize("case", FAILURES, ids=lambda case: "-".join(map(str, case)))
def test_the_rank_that_made_the_value_is_named_once(case, outcomes):
    outcome, (_, _, fault, rank) = outcomes[case], case
    (finding,) = outcome.report["findings"]
    assert finding["origin"]["line"] == line_of(LINES.get(fault, fault))
    assert (finding["rank"], finding["step"], finding["phase"]) == (rank, 2, PHASES.get(fault, fault))
    assert outcome.reports_printed == 1
    assert (outcome.status, outcome.report["complete"]) == (3, True)
    assert "Connection" not in outcome.stderr and "InternalFault" not in outcome.stderr


def test_a_maker_with_no_symptom_of_its_own_is_named_by_the_rank_that_has_one(outcomes):
    (finding,) = outcomes["fsdp", 2, "shard", 1].report["findings"]
    assert finding["symptom"]["text"].startswith("on rank 0 the gradient of")
    assert "It reached rank 0 through reduce_scatter." in finding["notes"]


def test_a_fault_on_every_rank_is_one_finding(outcomes):
    outcome = outcomes["everywhere"]
    (finding,) = outcome.report["findings"]
    assert finding["rank"] == 0
    assert "The same happened on ranks 0, 1, 2 and 3." in finding["notes"]
    assert outcome.reports_printed == 1


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_healthy_job_is_left_as_it_is(wrapper, outcomes):
    outcome = outcomes["healthy", wrapper]
    assert (outcome.status, outcome.report["findings"]) == (0, [])
    assert outcome.report["history"]["steps"] == 5
    assert "whynan" not in outcome.stderr
    assert outcome.results("weights") == outcomes["plain", wrapper].results("weights")


def test_a_ranks_own_exception_is_shown_and_ends_the_job(outcomes):
    outcome = outcomes["crash"]
    assert (outcome.status, outcome.report["findings"]) == (1, [])
    assert 'KeyError: "the program\'s own"' in outcome.stderr


@pytest.mark.parametrize(("job", "is_complete"), [("killed", False), ("slow", True)])
def test_the_report_has_every_ranks_findings_and_is_complete_once_all_have_ended(job, is_complete, outcomes):
    report = outcomes[job].report
    assert sorted((each["rank"], each["origin"]["op"]) for each in report["findings"]) == [
        (0, "log"),
        (1, "sqrt"),
    ]
    assert report["complete"] == is_complete


def test_warn_tells_once_and_lets_every_rank_finish(outcomes):
    outcome = outcomes["warn"]
    assert [(each["rank"], each["origin"]["line"]) for each in outcome.report["findings"]] == [
        (2, line_of("backward"))
    ]
    assert (outcome.status, outcome.reports_printed) == (3, 1)
    assert outcome.report["history"]["steps"] == 5


@pytest.mark.parametrize(
    "name", ["all_reduce", "async_all_reduce", "broadcast", "all_gather", "send", "functional", "relay"]
)
def test_a_value_is_traced_back_through_each_kind_of_exchange(name, outcomes):
    for seen in outcomes["collectives"].results(name):
        assert seen == {"rank": 1, "line": line_of("made", "exchanges.py"), "was_printed": True}


def test_an_overflow_in_the_sum_itself_blames_no_line(outcomes):
    for seen in outcomes["collectives"].results("overflow"):
        assert seen == {"rank": None, "line": None, "was_printed": True}


def test_ranks_that_catch_the_error_are_freed_from_their_collective(outcomes):
    outcome = outcomes["collectives"]
    assert [seen["rank"] for seen in outcome.results("one_sided")] == [1, 1]
    assert (outcome.status, outcome.reports_printed) == (0, 9)
