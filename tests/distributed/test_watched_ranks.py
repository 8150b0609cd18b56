"""`guard` and `watch` under torchrun."""

import pytest
from distributed.jobs import line_of, plain, run_jobs, traced

LAYOUTS = [("ddp", 4), ("fsdp", 2), ("hsdp", 4), ("by hand", 2)]
FAULTS = ["data", "forward", "backward", "shard"]
# For `run --watch`: the wrapper, how many ranks there are, the fault, and the rank that has it.
# A healthy epoch comes first, so that the fault is beyond the traced start.
UNCHANGED = [("ddp", 2, "forward", 0), ("fsdp", 4, "backward", 2), ("fsdp", 2, "optimizer", 1)]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout[0]}-{layout[1]}")
each_entry = pytest.mark.parametrize("entry", ["guard", "watch"])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    jobs = {layout: (layout[1], plain("watched.py", layout[0])) for layout in LAYOUTS}
    jobs["shapes"] = (2, plain("watched.py", "shapes"))
    jobs["exception"] = (2, plain("watched.py", "exception", "ddp"))
    jobs["sharded exception"] = (4, plain("watched.py", "exception", "fsdp"))
    for case in UNCHANGED:
        jobs[case] = (case[1], traced("training.py", case[0], *case[2:], 1, options=["--watch"]))
    for wrapper in ("ddp", "fsdp"):
        arguments = traced("training.py", wrapper, "exception", 0, 1, options=["--watch"])
        jobs["attached exception", wrapper] = (2, arguments)
    jobs["attached", "study"] = (2, traced("training.py", "ddp", "study", 0, options=["--watch"]))
    jobs["plain study"] = (2, plain("training.py", "ddp", "study", 0))
    jobs["skipping"] = (2, traced("training.py", "ddp", "data", 0, options=["--watch", "--on-failure=skip"]))
    return run_jobs(tmp_path_factory.mktemp("jobs"), jobs)


def finding(fault, layout, entry):
    """A guard cannot see into the dataset, so it names the batch and no line."""
    return [layout[1] - 1, 2, None if (fault, entry) == ("data", "guard") else line_of(fault)]


def fingerprints(outcome, name):
    found = [seen["fingerprint"] for seen in outcome.results(name)]
    assert all(found)
    return found


@each_layout
@each_entry
def test_a_healthy_step_costs_one_collective_and_changes_nothing(layout, entry, outcomes):
    outcome = outcomes[layout]
    assert fingerprints(outcome, f"healthy {entry}") == fingerprints(outcome, "healthy plain")
    more = (
        outcome.results(f"healthy {entry}")[0]["collectives"]
        - outcome.results("healthy plain")[0]["collectives"]
    )
    assert more == 5


@each_layout
@each_entry
@pytest.mark.parametrize("fault", FAULTS)
def test_all_ranks_veto_replay_and_raise_the_same_finding(layout, entry, fault, outcomes):
    outcome, name = outcomes[layout], f"{fault} {entry} raise"
    seen = [(each["raised"], each["findings"]) for each in outcome.results(name)]
    assert seen == [(True, [finding(fault, layout, entry)])] * layout[1]
    assert fingerprints(outcome, name) == fingerprints(outcome, "before")


@each_layout
@each_entry
@pytest.mark.parametrize("fault", FAULTS)
def test_all_ranks_skip_the_step_and_train_on(layout, entry, fault, outcomes):
    outcome, name = outcomes[layout], f"{fault} {entry} skip"
    findings = [finding(fault, layout, entry)] if entry == "guard" else []
    seen = [(each["raised"], each["skipped"], each["findings"]) for each in outcome.results(name)]
    assert seen == [(False, 1, findings)] * layout[1]
    assert fingerprints(outcome, name) == fingerprints(outcome, "without")


@each_layout
def test_weights_spoiled_on_one_rank_stop_them_all(layout, outcomes):
    seen = [(each["raised"], each["findings"][0][0]) for each in outcomes[layout].results("optimizer")]
    assert seen == [(True, layout[1] - 1)] * layout[1]


@each_layout
def test_each_failure_is_printed_once(layout, outcomes):
    outcome = outcomes[layout]
    assert (outcome.status, outcome.reports_printed) == (0, 3 * len(FAULTS) + 1)
    assert outcome.stderr.count("skipped step 2") == len(FAULTS)
    assert f"skipped step 2, because on rank {layout[1] - 1} the loss is NaN" in outcome.stderr


def test_an_exception_on_one_rank_is_explained_and_frees_the_others(outcomes):
    outcome = outcomes["exception"]
    seen = [(each["raised"], each["findings"]) for each in outcome.results("exception")]
    assert seen == [(True, [[1, 2, line_of("forward")]])] * 2
    assert outcome.reports_printed == 1


def test_gradients_accumulated_without_syncing_are_replayed_together(outcomes):
    assert outcomes["shapes"].results("accumulating") == [{"rank": 1, "line": line_of("forward")}] * 2


def test_ranks_with_a_model_each_do_not_wait_for_one_another(outcomes):
    seen = outcomes["shapes"].results("independent")
    assert [(each["skipped"], each["collectives"]) for each in seen] == [(0, 0), (1, 0)]


def test_uneven_inputs_under_join_finish(outcomes):
    outcome = outcomes["shapes"]
    assert [each["raised"] for each in outcome.results("joining")] == [False, False]
    assert outcome.stderr.count("DDP runs under Join") == 1


def test_a_loop_that_ends_differently_on_each_rank_issues_no_stray_collective(outcomes):
    first, second = outcomes["shapes"].results("uneven")
    assert first == second and first["fingerprint"] and first["total"] == [2] * 5


def test_a_rank_that_keeps_away_from_the_update_joins_the_vote(outcomes):
    first, second = outcomes["shapes"].results("own test")
    assert first == second and first["fingerprint"] and first["skipped"] == 1


def test_one_ranks_spike_is_skipped_by_all(outcomes):
    first, second = outcomes["shapes"].results("spiking")
    assert first == second and first["fingerprint"] and first["skipped"] == 1
    assert outcomes["shapes"].stderr.count("spike at step 70") == 1


def test_watching_only_one_rank_leaves_the_training_whole(outcomes):
    outcome = outcomes["shapes"]
    first, second = fingerprints(outcome, "one rank watched")
    assert first == second
    assert outcome.stderr.count("Not every rank is watched") == 1


def test_an_exception_that_cannot_be_replayed_ends_the_job_as_it_would_have(outcomes):
    outcome = outcomes["sharded exception"]
    assert outcome.status == 1 and "probability tensor contains" in outcome.stderr
    assert "whynan: " in outcome.stderr and "Rank 1 raised" in outcome.stderr


def test_an_unchanged_scripts_exception_before_any_collective_is_replayed_on_its_rank(outcomes):
    outcome = outcomes["attached exception", "ddp"]
    (found,) = outcome.report["findings"]
    assert (outcome.status, found["rank"], found["origin"]["line"]) == (3, 0, line_of("forward"))


def test_the_advice_to_trace_a_job_keeps_its_launcher(outcomes):
    (found,) = outcomes["attached exception", "fsdp"].report["findings"]
    assert (found["rank"], found["origin"]) == (0, None)
    assert "launch the job again with `--trace-from 7`" in found["fix"]["text"]


@pytest.mark.parametrize("case", UNCHANGED, ids=lambda case: "-".join(map(str, case)))
def test_an_unchanged_script_is_watched_on_every_rank(case, outcomes):
    outcome, (_, _, fault, rank) = outcomes[case], case
    (found,) = outcome.report["findings"]
    line = found["origin"] and found["origin"]["line"]
    assert (found["rank"], line) == (rank, None if fault == "optimizer" else line_of(fault))
    assert (outcome.status, outcome.reports_printed) == (3, 1)


def test_an_unchanged_script_skips_on_every_rank(outcomes):
    outcome = outcomes["skipping"]
    first, second = fingerprints(outcome, "weights")
    assert first == second
    assert outcome.stderr.count("skipped step 2") == outcome.stderr.count("skipped 1 step in all") == 1


def test_what_one_rank_trains_by_itself_starts_no_vote(outcomes):
    outcome = outcomes["attached", "study"]
    assert (outcome.status, outcome.report["findings"]) == (0, [])
    assert fingerprints(outcome, "weights") == fingerprints(outcomes["plain study"], "weights")
    assert "whynan" not in outcome.stderr
