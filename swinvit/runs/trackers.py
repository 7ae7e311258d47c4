"""`swinvit track`: copying metrics.jsonl to W&B or MLflow, through accelerate's trackers.

A run repeats the steps since its checkpoint with the same values. So whatever a tracker has already is not sent again.
"""

import json
import os
import select
import signal
import sys
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import GeneralTracker, MLflowTracker, WandBTracker

from swinvit.console import warn
from swinvit.data.remote.addresses import redact
from swinvit.errors import Outage, UserError
from swinvit.files import digest
from swinvit.recipe.loading import chosen_settings, load_recipe
from swinvit.runs.folder import RECIPE, RunFolder
from swinvit.runs.identity import training_settings
from swinvit.runs.tags import tag_of
from swinvit.runs.tracking import require_installed

PROJECT = "swinvit"  # unless WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME names another
POLL_SECONDS = 2
RETRY_SECONDS = 60


class Session:
    """A connection to the tracked run. The run's events keep that one's id."""

    name: str
    tracker: GeneralTracker

    def __init__(self, run: RunFolder, start: int | None) -> None:
        self.run = run
        self.start = start
        self.settings = training_settings(chosen_settings(load_recipe(run.path / RECIPE)))
        self.last_steps: dict[str, int] = defaultdict(int)  # that the tracker has, by tag
        self.offset = 0
        # A run that has not saved yet may start again with other settings, and is then another run.
        key = {"tracker": self.name, "settings": digest(self.settings)}
        known = next((event["id"] for event in run.events("tracked") if key.items() <= event.items()), None)
        tracked = self.connect(known)
        if not known:
            run.record("tracked", step=start or 0, id=tracked, **key)
            self.tracker.store_init_configuration(self.settings)

    def connect(self, known: str | None) -> str:
        """Returns the tracked run's id."""
        raise NotImplementedError

    def _send(self, record: dict[str, Any]) -> None:
        step = record.pop("step")
        tagged = {tag_of(name): value for name, value in record.items() if value is not None}
        if new := {tag: value for tag, value in tagged.items() if step > self.last_steps[tag]}:
            self.tracker.log(new, step=step)

    def send_new_lines(self) -> None:
        with self.run.metrics.open("rb") as file:
            file.seek(self.offset)
            while (line := file.readline()).endswith(b"\n"):
                self._send(json.loads(line))
                self.offset += len(line)


class MlflowSession(Session):
    name = "mlflow"

    def connect(self, known: str | None) -> str:
        import mlflow

        mlflow.end_run()  # that of an earlier attempt
        self.tracker = MLflowTracker(PROJECT, run_id=known, run_name=self.run.path.absolute().name)
        self.tracker.start()
        tracked = self.tracker.tracker
        for tag in tracked.data.metrics:
            history = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, tag)
            self.last_steps[tag] = max(metric.step for metric in history)
        return str(tracked.info.run_id)


class WandbSession(Session):
    name = "wandb"

    def connect(self, known: str | None) -> str:
        tracked = known or uuid.uuid4().hex
        # By default it would upload the command line and the console, where an address may hold a credential.
        settings = {"console": "off", "x_disable_meta": True, "x_disable_stats": True}
        options = {"id": tracked, "name": self.run.path.absolute().name, "resume": "allow", "settings": settings}
        self.tracker = WandBTracker(os.environ.get("WANDB_PROJECT", PROJECT), **options)
        self.tracker.start()
        run = self.tracker.tracker
        last = (self.start or 0) if run.offline and known else run.step - 1
        self.last_steps = defaultdict(lambda: last)
        return tracked


def _has_ended(seconds: float) -> bool:
    """Waits for training to close this process's input."""
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _copy(session: Session, is_following: bool) -> None:
    while is_following and not _has_ended(POLL_SECONDS):
        session.send_new_lines()
    session.send_new_lines()
    session.tracker.finish()


def send_run(path: Path, name: str, follow_from: int | None) -> None:
    """With `follow_from`, the step at which training has started, it goes on until training ends."""
    require_installed([name])
    run = RunFolder(path)
    if not run.metrics.exists():
        raise UserError(f"{path} is not a run folder. Give the run's run.dir.")
    is_following = follow_from is not None
    if is_following:  # Slurm signals every process of a job, and the run has yet to save
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    PartialState(cpu=True)
    kind = MlflowSession if name == "mlflow" else WandbSession
    has_warned = False
    while True:
        try:
            return _copy(kind(run, follow_from), is_following)
        except Exception as error:  # each client raises its own, its HTTP library's and its database's
            reason = f"Cannot reach {name}: {' '.join(map(redact, str(error).split()))[:400]}"
        if not is_following or _has_ended(0):
            raise Outage(reason)
        if not has_warned:
            warn(f"{reason} Training goes on, and the values are sent when it answers.")
        has_warned = True
        _has_ended(RETRY_SECONDS)
