"""`swinvit gpu-check` on CPU ranks: it passes what is right, fails what is wrong, and no case hides another."""

import json
import os
import subprocess
import sys

import pytest
from helpers import cli

from swinvit.check import supervisor
from swinvit.check.parts import PARTS

# The command, with its cases run by the module below.
COMMAND = """
import sys
from swinvit.check import case_process, supervisor
from swinvit.cli import main
from swinvit.processes import run_ranks
import os, with_faults
if "RANK" not in os.environ:
    sys.exit(run_ranks([sys.executable, *sys.argv], 2))
case_process.MODULE = "with_faults"
supervisor.PARTS["network"] = with_faults.network
wait = supervisor._await_case
supervisor._await_case = lambda child, title, seconds, ranks: wait(child, title, 2 if title == "hangs" else 400, ranks)
main()
"""
WITH_FAULTS = """
import os, signal, sys, time
from pathlib import Path
from swinvit.check import case_process, parts, training
from swinvit.optim.muon import Orthogonalizer

def on_rank_1(fault):
    return lambda work: fault() if os.environ["RANK"] == "1" else {}

def network():
    return {
        "crashes": on_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL)),
        "works": training.collectives,
        "hangs": on_rank_1(lambda: time.sleep(999)),
    }

if __name__ == "__main__":
    parts.PARTS["network"] = network
    gather = Orthogonalizer._all_gather
    Orthogonalizer._all_gather = lambda self, own, incoming: gather(self, [x.flip(0) for x in own], incoming)
    case_process._run_cases(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
    signal.pause()
"""


def results_in(folder):
    (path,) = folder.glob("*/results.json")
    assert sorted(os.listdir(path.parent)) == ["logs", "results.json"]
    return json.loads(path.read_text())


def test_a_wrong_result_a_crash_and_a_hang_each_fail_one_case(tmp_path):
    (tmp_path / "command.py").write_text(COMMAND)
    (tmp_path / "with_faults.py").write_text(WITH_FAULTS)
    command = [sys.executable, "command.py", "gpu-check", "network", "muon", "--out", "out"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert result.returncode == 1 and "4 of 11 cases failed" in result.stdout, result.stdout + result.stderr
    results = results_in(tmp_path / "out")
    errors = {title: case["error"] for title, case in results["cases"].items() if not case["passed"]}
    assert list(errors) == ["network: crashes", "network: hangs", "muon: ViT under DDP", "muon: Swin under DDP"]
    assert "On rank 1" in errors["network: crashes"] and "SIGKILL" in errors["network: crashes"]
    assert "On rank 1" in errors["network: hangs"] and "had not ended after 2 s" in errors["network: hangs"]
    assert "The update of" in errors["muon: ViT under DDP"]
    assert "CheckFailed" in results["cases"]["muon: ViT under DDP"]["log_tail"]
    assert (results["passed"], results["rehearsal"], len(results["machine"]["ranks"])) == (False, True, 2)


def test_the_other_parts_pass_on_one_rank(tmp_path):
    others = [part for part in PARTS if part not in ("muon", "zero")]  # `options` has the code of `zero`
    result = cli("gpu-check", *others, "--out", tmp_path)
    results = results_in(tmp_path)
    assert results["passed"] and {title.partition(":")[0] for title in results["cases"]} == set(others)
    assert "no GPU was tested" in result.stdout


def test_a_mistyped_part_is_refused(tmp_path):
    assert "Did you mean zero?" in cli("gpu-check", "zer0", "--out", tmp_path, status=2).stderr


@pytest.mark.parametrize("cases", [1, 2, 8])
def test_a_part_ends_within_eight_minutes_even_if_every_case_hangs(cases):
    left = supervisor.PART_SECONDS
    for after in reversed(range(cases)):
        allowed = supervisor._time_for_a_case(left, after)
        assert allowed >= supervisor.RESERVED_SECONDS
        left -= allowed
    assert 0 <= left < 1 and supervisor.PART_SECONDS < 480
