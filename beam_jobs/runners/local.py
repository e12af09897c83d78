"""The runners that execute a job on this machine."""

from beam_jobs.runners.base import JobSpec, Runner

# The options that have an effect in a local run: Beam's classes of options, and some single ones.
_USABLE_OPTION_GROUPS = ("StandardOptions", "DirectOptions", "TypeOptions", "DebugOptions", "ProfilingOptions")
_OTHER_USABLE_OPTIONS = {"job_name", "pickle_library", "save_main_session"}


class LocalRunner(Runner):
    """Beam's engines that run inside the launcher's process."""

    @property
    def runs_in_launcher(self) -> bool:
        return self.options.runner_name != "BundleBasedDirect" and not self.options.get_options_declared_by(
            "DirectOptions"
        )

    def get_unsupported_options(self) -> set[str]:
        return (
            self.option_values.keys()
            - self.options.get_options_declared_by(*_USABLE_OPTION_GROUPS)
            - _OTHER_USABLE_OPTIONS
        )

    def execute_job(self, job: JobSpec, quiet: bool) -> None:
        if self.options.runner_name != "BundleBasedDirect":
            # By name, DirectRunner would first try to download Prism. This is the engine that it falls back on.
            from apache_beam.runners.portability.fn_api_runner import FnApiRunner

            self.beam_runner = FnApiRunner()
        self.submit_pipeline(job, self.options.flags).wait_until_finish()


class PrismRunner(Runner):
    """Beam's local runner in a separate program, which Beam downloads."""

    def execute_job(self, job: JobSpec, quiet: bool) -> None:
        self.submit_pipeline(job, self.options.flags).wait_until_finish()
