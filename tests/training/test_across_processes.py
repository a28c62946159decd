"""One job of 2 processes x 4 devices, held against this process's 8 devices."""

import json
import os
import re
import signal

import psutil
import pytest

from autopar.cli.main import main
from support import processes, training_checks
from support.saved_model import batch, losses, make
from support.training_checks import PLANS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def alone(folder):
    trainer = make(*PLANS["level_3"])
    found = training_checks.train(trainer, is_split=False)
    trainer.save(folder / "from_1")
    trainer.wait()
    return trainer, found, float(trainer.evaluate([batch(0), batch(1)]).loss)


@pytest.fixture(scope="module")
def ranks(folder, alone):
    processes.launch("-m", "support.training_checks", folder, devices=4)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("plan", PLANS)
def test_the_losses_are_those_of_one_process(ranks, alone, plan):
    expected = alone[1]
    if plan == "mp_across":  # accumulation changes what batch norm and dropout see
        expected = training_checks.train(make(*PLANS[plan]), is_split=False)
    assert ranks[0][plan] == ranks[1][plan] == pytest.approx(expected, rel=1e-5)


def test_gloos_reduce_scatter_which_corrupts_large_blocks_is_never_used(ranks):
    assert ranks[0]["collectives"] == ["all_gather", "all_reduce", "all_to_all"]
    assert ranks[0]["own_scatters"] == [[True, ["all_to_all"]]] * 3


def test_all_use_the_first_ones_plan(ranks):
    assert ranks[0]["plan"] == ranks[1]["plan"]
    assert [rank["decided_once"] for rank in ranks] == [5_000_000] * 2


def test_each_process_feeds_its_own_devices_on_a_mesh_that_interleaves_them(ranks):
    for rank in ranks:
        assert rank["interleaved"] == [[0, 1, 10, 11, 2, 3, 12, 13], 0.5, [0, 1, 2]]
    # Row 0 tells every process the batch's type.
    assert ranks[0]["needed_rows"] == [[0, 1, 2, 3, 8, 9, 10, 11], True]
    assert ranks[1]["needed_rows"] == [[0, 4, 5, 6, 7, 12, 13, 14, 15], True]


def test_rows_that_two_processes_hold_pass_between_the_devices(ranks):
    assert [rank["shared_rows"] for rank in ranks] == [[[0, 1], [2, 3], [10, 11], [12, 13]]] * 2


def test_verify_and_evaluate(ranks, alone):
    for rank in ranks:
        assert rank["verify"] is True
        assert rank["evaluate"] == pytest.approx(alone[2], rel=1e-5)


def test_checkpoints_move_between_process_counts(ranks, alone, folder):
    trainer, _, held_out = alone
    for rank in ranks:
        assert rank["resumed"] == [True, 0]
        assert rank["restored"] == pytest.approx(held_out, rel=1e-5)
    expected = losses(trainer, [4, 5])
    assert trainer.restore(folder / "from_2").step == 4
    assert losses(trainer, [4, 5]) == pytest.approx(expected, rel=1e-5)
    assert os.listdir(folder / "from_2") == ["4"]


def test_weights_that_span_the_processes_load_into_another_plan(ranks):
    assert [rank["loaded"] for rank in ranks] == [True, True]


def test_a_change_in_place_that_all_make_takes_effect(ranks):
    assert [rank["same_edit"] for rank in ranks] == [0.5, 0.5]


def test_a_piece_that_lives_in_one_process_is_saved(ranks):
    assert [rank["stages"] for rank in ranks] == [[0, 1, 2], list(range(3, 15))]


def test_a_check_that_fails_in_one_process_leaves_the_state_in_all(ranks):
    for rank in ranks:
        message, is_unchanged = rank["failed_check"]
        assert "bad batch" in message and is_unchanged


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("failed_write", "No space left"),
        ("not_shared", "file system that all hosts share"),
        ("not_seen", "Process 1 cannot see .*elsewhere/4"),
        ("other_rows", r"rank 0: evaluate\(float32\[8, 6\].*rank 1: evaluate\(float32\[24, 6\]"),
        ("other_values", "other values on rank 1"),
        ("other_program", "another program on rank 1"),
        ("other_weights", "other weights on rank 1"),
        ("other_factory", "other weights on rank 1"),
        ("other_seed", "rng other values on rank 1"),
        ("other_rate", "other constants on rank 1"),
        ("other_injected_rate", "optimizer starts with other values on rank 1"),
        ("other_edit", "learning_rate other values on rank 1"),
        ("other_load", "norm.mean other values on rank 1"),
        ("unseeded", "other values on rank 1.*is_dataset_splitted"),
        ("ran_out", "rank 1 ran out of data after 2 batches"),
        ("other_width", r"\[rows, 2\] on rank 0, but .*\[rows, 3\] on rank 1"),
        ("bad_batch", r"batch\['x'\] is a str"),
    ],
)
def test_a_fault_of_one_is_an_error_in_all(ranks, check, message):
    for rank in ranks:
        assert re.match(f"AutoparError: .*{message}", str(rank[check]), re.DOTALL)
        assert rank["still_usable"] is True


RUN = """
model: {name: "support.user_code:regressor", hidden: 16}
loss: support.user_code:squared_error
data: {function: "support.user_code:points", batch_size: 8, holdout: 0.225}
optimizer: {name: adam, learning_rate: 1e-3}
parallel: {dp_config: {sharding_level: 3}}
log_every: 1
"""


def logged_losses(path):
    records = map(json.loads, path.read_text().splitlines())
    return [(record["step"], record["loss"]) for record in records if "loss" in record]


def test_autopar_train_outlives_a_killed_rank_and_saves_on_sigterm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(RUN)
    train = ["train", "run.yaml", "steps=1000000", "checkpoint={directory: saved, every: 5}"]
    options = ["--nproc", 2, "--devices-per-proc", 2, "--max-restarts", 1, "--grace", 120]
    with processes.Launch(*options, "-m", "autopar", *train, "log_file=job.jsonl") as job:
        job.wait_for("step 12/")
        children = psutil.Process(job.process.pid).children()
        next(child for child in children if child.environ()["AUTOPAR_RANK"] == "1").kill()
        job.wait_for("Resuming from step")
        resumed = int(re.search(r"Resuming from step (\d+)", job.output)[1])
        job.wait_for("  loss ", count=job.output.count("  loss ") + 2)
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 128 + signal.SIGTERM
    assert "rank 1 was killed by signal 9" in job.output
    assert resumed >= 5
    logged = logged_losses(tmp_path / "job.jsonl")
    last = logged[-1][0]
    assert max(int(name) for name in os.listdir("saved") if name.isdigit()) == last

    assert main([*train, f"steps={last + 2}", "log_file=job.jsonl"]) == 0
    logged = logged_losses(tmp_path / "job.jsonl")
    assert main(["train", "run.yaml", f"steps={max(logged)[0]}", "log_file=unbroken.jsonl"]) == 0
    unbroken = dict(logged_losses(tmp_path / "unbroken.jsonl"))
    assert dict(logged).keys() == unbroken.keys()
    assert [x for _, x in logged] == pytest.approx([unbroken[i] for i, _ in logged], rel=1e-4)
