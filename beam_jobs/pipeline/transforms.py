"""The Beam graph of every job, on every runner:

    Impulse -> Scan -> DistributeTasks -> Preprocess -> Plan -> DistributeTasks -> WriteShard -> Commit

Scan, Plan and Commit run once, and call the job's methods. Preprocess and WriteShard run the tasks that the step before
has emitted. Only those small tasks are shuffled, never pixels or sample tables.

`no_annotations` keeps Beam from deriving type hints, which would cost a twentieth of a small run.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsSingleton, PCollection, TaggedOutput
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints import no_annotations

from beam_jobs import executor
from beam_jobs.environment import EnvironmentVersions
from beam_jobs.executor import TaskThreadPool
from beam_jobs.output.directory import create_run_id
from beam_jobs.pipeline.error_transport import encode_user_errors
from beam_jobs.pipeline.job import AnyJob
from beam_jobs.tasks.task import StepOutput, Task
from schemas import concurrency

type _KeyedTask = tuple[int, Task[Any]]

_TASKS_TAG = "tasks"


class RunTasksFn(beam.DoFn):
    """Runs the tasks of each element on an executor, and emits the results as they finish.

    Beam hands a DoFn one element at a time. Keeping several tasks pending is what uses all cores.
    """

    def __init__(self, environment: EnvironmentVersions | None) -> None:
        self._environment = environment  # unpickling it checks the versions of each worker that runs tasks

    def start_bundle(self) -> None:
        self._executor = executor.get_process_pool() or TaskThreadPool()
        self._pending: set[Future[Any]] = set()

    @no_annotations
    def process(self, group: tuple[int, Iterable[Task[Any]]]) -> Iterator[Any]:
        _, tasks = group
        with self._cancel_tasks_on_error():
            self._pending.update(self._executor.submit(task.run_task) for task in tasks)
            results = self._collect_results(max_pending=self._executor.max_pending_tasks - 1)
        yield from results

    def finish_bundle(self) -> Iterator[Any]:
        with self._cancel_tasks_on_error():
            results = self._collect_results(max_pending=0)
        if isinstance(self._executor, TaskThreadPool):  # the process pool lasts for the whole run
            self._executor.shutdown()
        yield from map(GlobalWindows.windowed_value, results)

    def _collect_results(self, max_pending: int) -> list[Any]:
        results = []
        while len(self._pending) > max_pending:
            future = concurrency.wait_for_first(self._pending)
            self._pending.remove(future)
            results.append(future.result())
        return results

    @contextmanager
    def _cancel_tasks_on_error(self) -> Iterator[None]:
        """No task may still be writing when the launcher cleans up after the failure."""
        try:
            with encode_user_errors():
                yield
        except BaseException:
            self._executor.shutdown(cancel_futures=True)
            raise


class _Scanned(NamedTuple):
    scan_result: PCollection[Any]  # one element
    preprocess_results: PCollection[Any]


class _Planned(NamedTuple):
    plan: PCollection[Any]  # one element
    shard_tasks: PCollection[_KeyedTask]


class _Written(NamedTuple):
    plan: PCollection[Any]
    checkpoints: PCollection[Any]


class _JobTransform(beam.PTransform):
    def __init__(self, job: AnyJob, template_run: AsSingleton | None = None) -> None:
        """`template_run` is the job that each run of a template computes, which the steps get in place of `job`."""
        super().__init__()
        self._job = job
        self._job_argument = template_run or job

    def _run_tasks(self, tasks: PCollection[_KeyedTask], step_name: str) -> PCollection[Any]:
        """Each task has a key of its own, so grouping spreads the tasks over the workers.

        `Reshuffle` would do the same, but its four more DoFns take 45 ms to construct, in even the smallest run.
        """
        distributed_tasks = tasks | "DistributeTasks" >> beam.GroupByKey()
        return distributed_tasks | step_name >> beam.ParDo(RunTasksFn(self._job.environment))


class ConvertImages(_JobTransform):
    """The whole job. Its output has one element, the manifest, once the dataset is published."""

    @no_annotations
    def expand(self, begin: Any) -> PCollection[Any]:
        job = self._job
        template_run = _start_template_run(begin, job) if job.is_template else None
        planned = begin | ListImages(job, template_run) | PlanShards(job, template_run)
        return planned | WriteShards(job, template_run) | Publish(job, template_run)


class ListImages(_JobTransform):
    """Scans the source, and preprocesses the images that the plan must know."""

    @no_annotations
    def expand(self, begin: Any) -> _Scanned:
        scan = beam.FlatMap(_scan_input, self._job_argument).with_outputs(_TASKS_TAG, main="value")
        outputs = begin | beam.Impulse() | "Scan" >> scan
        return _Scanned(outputs.value, self._run_tasks(outputs[_TASKS_TAG], "Preprocess"))


class PlanShards(_JobTransform):
    """Assigns each record to its split and its shard."""

    @no_annotations
    def expand(self, scanned: _Scanned) -> _Planned:
        plan = beam.FlatMap(_plan_shards, AsIter(scanned.preprocess_results), self._job_argument)
        outputs = scanned.scan_result | "Plan" >> plan.with_outputs(_TASKS_TAG, main="value")
        return _Planned(outputs.value, outputs[_TASKS_TAG])


class WriteShards(_JobTransform):
    """Writes each shard into staging."""

    @no_annotations
    def expand(self, planned: _Planned) -> _Written:
        return _Written(planned.plan, self._run_tasks(planned.shard_tasks, "WriteShard"))


class Publish(_JobTransform):
    """Moves the shards into the output once all are written. Its output has one element, the manifest."""

    @no_annotations
    def expand(self, written: _Written) -> PCollection[Any]:
        return written.plan | "Commit" >> beam.Map(_commit_shards, AsIter(written.checkpoints), self._job_argument)


def _start_template_run(begin: Any, job: AnyJob) -> AsSingleton:
    run_id = begin | "TemplateImpulse" >> beam.Impulse() | "CreateRunId" >> beam.Map(lambda _: create_run_id())
    # The shuffle persists the id, so that a start that the runner repeats is still the same run.
    persisted_run_id = run_id | "PersistRunId" >> beam.Reshuffle()
    return AsSingleton(persisted_run_id | "StartRun" >> beam.Map(_start_run, job))


@no_annotations
def _start_run(run_id: str, job: AnyJob) -> AnyJob:
    with encode_user_errors():
        return job.start_template_run(run_id)


@no_annotations
def _scan_input(impulse: bytes, job: AnyJob) -> list[Any]:
    with encode_user_errors():
        return _to_elements(job.scan_input())


@no_annotations
def _plan_shards(scan_result: Any, preprocess_results: Iterable[Any], job: AnyJob) -> list[Any]:
    with encode_user_errors():
        return _to_elements(job.plan_shards(scan_result, preprocess_results))


@no_annotations
def _commit_shards(plan: Any, checkpoints: Iterable[Any], job: AnyJob) -> Any:
    with encode_user_errors():
        return job.commit_shards(plan, checkpoints)


def _to_elements(step_output: StepOutput[Any]) -> list[Any]:
    return [step_output.value, *(TaggedOutput(_TASKS_TAG, keyed_task) for keyed_task in enumerate(step_output.tasks))]
