"""state.safetensors: what one stage of a run passes to the next.

The file's metadata holds a JSON header under `gatecut` and a checksum under `sha256`. Tensor names
are `<role>/<name>`, where the role is a network's key in the header, `z` or `open`.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from compressor.analysis.units import Analysis
from compressor.core.settings import Settings
from compressor.graph.network import Network
from compressor.graph.serialization import deserialize_network, serialize_network
from compressor.search.state import LearnedGates
from compressor.storage.checksums import view_as_bytes
from compressor.storage.codec import FORMAT_VERSION, decode, encode, require_keys
from compressor.storage.gate_sites import collect_from_sites, group_by_site
from compressor.storage.migrations import migrate_state_header, require_known_format
from compressor.storage.run_directory import STATE_FILENAME, require_state_file
from compressor.storage.run_record import RunRecord
from exporters.errors import InputError, wrap_input_errors

FIRST_FORMAT_WITH_CHECKSUM = 3
HEADER_KEYS = ("format", "settings", "record", "networks", "gates")


@dataclass
class RunState:
    settings: Settings
    record: RunRecord
    network: Network
    learned_gates: LearnedGates | None = None
    """Held between `gatecut train` and `gatecut cut`."""
    teacher: Network | None = None
    """Held until the last cut."""
    earlier_sizes: list[Network] = field(default_factory=list)
    """The networks for all but the highest of several speed-ups."""


def save_state(state: RunState, directory: Path) -> None:
    networks = {"network": state.network, "teacher": state.teacher}
    networks |= {f"size{index}": network for index, network in enumerate(state.earlier_sizes)}
    descriptions, tensors_by_role, gates = {}, {}, None
    for role, network in networks.items():
        if network is not None:
            descriptions[role], tensors_by_role[role] = serialize_network(network)
    if learned_gates := state.learned_gates:
        rules_version = learned_gates.analysis.trace.rules_version
        gates = {"unit_count": learned_gates.analysis.unit_count, "rules_version": rules_version}
        tensors_by_role["z"] = group_by_site(learned_gates.analysis, learned_gates.z)
        tensors_by_role["open"] = group_by_site(
            learned_gates.analysis, learned_gates.is_open.float()
        )

    header = {
        "format": FORMAT_VERSION,
        "settings": state.settings.to_options(),
        "record": encode(state.record),
        "networks": descriptions,
        "gates": gates,
    }
    tensors = {
        f"{role}/{name}": tensor
        for role, named_tensors in tensors_by_role.items()
        for name, tensor in named_tensors.items()
    }
    _separate_shared_tensors(tensors)
    text = json.dumps(header)
    save_file(
        tensors,
        directory / STATE_FILENAME,
        {"gatecut": text, "sha256": _compute_state_checksum(text, tensors)},
    )


def load_state(directory: Path) -> RunState:
    """Read a state file of any format. Raise `InputError` if it is missing or damaged."""
    path = require_state_file(directory)
    with wrap_input_errors(f"{path} is damaged"):
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            # The copies do not depend on the memory-mapped file, which a later stage replaces.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata["gatecut"])
        require_known_format(header["format"], path)
        needs_checksum = header["format"] >= FIRST_FORMAT_WITH_CHECKSUM or "sha256" in metadata
        if needs_checksum and metadata["sha256"] != _compute_state_checksum(
            metadata["gatecut"], tensors
        ):
            raise InputError(f"{path} is damaged: its checksum does not match its contents")
        return _decode_state(migrate_state_header(header), tensors)


def _compute_state_checksum(header: str, tensors: dict[str, Tensor]) -> str:
    """Return the SHA-256 of the header and of each tensor's name, dtype, shape and bytes."""
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(view_as_bytes(tensor))
    return digest.hexdigest()


def _separate_shared_tensors(tensors: dict[str, Tensor]) -> None:
    """Copy each tensor that shares its storage with an earlier one, which safetensors rejects."""
    addresses = set()
    for name, tensor in tensors.items():
        if (address := tensor.untyped_storage().data_ptr()) in addresses:
            tensors[name] = tensor.clone()
        addresses.add(address)


def _decode_state(header: dict[str, Any], tensors: dict[str, Tensor]) -> RunState:
    require_keys("header", header, HEADER_KEYS)
    tensors_by_role: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        role, _, name = key.partition("/")
        tensors_by_role.setdefault(role, {})[name] = tensor
    networks = {
        role: deserialize_network(description, tensors_by_role.pop(role))
        for role, description in header["networks"].items()
    }
    state = RunState(
        Settings.from_options(header["settings"]),
        decode(header["record"]),
        networks.pop("network"),
        teacher=networks.pop("teacher", None),
        earlier_sizes=[networks[f"size{index}"] for index in range(len(networks))],
    )
    if gates := header["gates"]:
        analysis = Analysis(state.network, state.settings.transforms.keep, gates["rules_version"])
        z, is_open = (
            collect_from_sites(analysis, tensors_by_role.pop(role, {}), gates["unit_count"])
            for role in ("z", "open")
        )
        state.learned_gates = LearnedGates(analysis, z, is_open > 0)
    require_keys("tensor table", tensors_by_role, required=())
    return state
