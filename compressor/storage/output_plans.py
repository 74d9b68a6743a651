"""Which files each command writes, and which earlier files it makes obsolete."""

from compressor.core.settings import Settings
from compressor.storage import run_directory
from compressor.storage.manifest import FileRole
from compressor.storage.output_directory import OutputPlan

TRAIN = OutputPlan(
    filenames=run_directory.STATE_FILENAMES, role=FileRole.STATE, superseded_roles=tuple(FileRole)
)
CUT = OutputPlan(
    filenames=(run_directory.STATE_FILENAME, run_directory.PROGRAM_FILENAME),
    role=FileRole.STATE,
    continues_run=True,
)
MODEL_EXPORT = OutputPlan(filenames=run_directory.MODEL_FILENAMES, role=FileRole.EXPORT)


def plan_compress(settings: Settings) -> OutputPlan:
    return OutputPlan(
        filenames=run_directory.list_result_filenames(settings) + run_directory.STATE_FILENAMES,
        role=FileRole.RESULT,
        superseded_roles=tuple(FileRole),
    )


def plan_run_export(settings: Settings, is_in_place: bool) -> OutputPlan:
    """`is_in_place` is whether the destination is the run's own directory."""
    return OutputPlan(
        filenames=run_directory.list_result_filenames(settings),
        role=FileRole.RESULT if is_in_place else FileRole.EXPORT,
        superseded_roles=(FileRole.RESULT, FileRole.EXPORT),
        continues_run=is_in_place,
    )
