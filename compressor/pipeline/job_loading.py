"""Create the job of `compress` or `train` from its options."""

import os
from pathlib import Path
from typing import Any

from compressor.core.job import DEFAULT_OUTPUT_DIRECTORY, Job
from compressor.core.progress import NoticeCallback
from compressor.pipeline.option_checks import find_unused_job_options, refuse_unused_options
from compressor.storage import run_directory


def load_job(
    config: str | os.PathLike[str] | None, options: dict[str, Any], notify: NoticeCallback
) -> Job:
    """`options` override `config`. With `resume` and no model, the run's own config is used."""
    if options.get("resume") and config is None and "model" not in options:
        config = run_directory.find_saved_config(Path(options.get("out", DEFAULT_OUTPUT_DIRECTORY)))
    job = Job.from_options(options) if config is None else Job.from_config(config, options)
    refuse_unused_options(find_unused_job_options(job), job.settings, job.recorded_options, notify)
    return job
