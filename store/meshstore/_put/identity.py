"""Who is putting: a rank of a process group, a rank of a proc mesh, or a process on its own."""

from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Writer
from meshstore_core.planner.slices import TensorSlice, slice_rank
from meshstore_core.regions import box_region

from .._dtensor.jobs import process_group_identity
from .._process import mesh_place, process_token


def job_writer(simulated_rank: int | None) -> Writer | None:
    found = process_group_identity() or mesh_place()
    if found is None:
        return None
    job, rank = found
    return Writer(job, rank if simulated_rank is None else simulated_rank)


def lone_writer(what: str, is_part: bool, version: int | None, spec: TensorSlice | None) -> Writer:
    """Outside any job only `version=` ties parts together, and one process may bring several."""
    if not is_part:
        return Writer(process_token(), 0)
    if version is None:
        raise InvalidValueError(
            f"{what}: this process is in no process group and no Monarch proc mesh, so its parts "
            "cannot be matched with others' by count. Pass version=."
        )
    if spec is None:
        return Writer("", 0, process_token())
    box = box_region(spec.offsets, spec.local_shape)
    return Writer("", slice_rank(spec) or 0, f"{process_token()}{box}")
