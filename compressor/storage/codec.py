"""Convert records and networks to and from tensors, numbers and strings in built-in containers."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from compressor.graph.network import Network
from compressor.graph.serialization import deserialize_network, serialize_network
from compressor.storage.records import SCHEMAS, StoredFields
from exporters.errors import InputError

FORMAT_VERSION = 3
_SCHEMA_BY_NAME = {schema.name: schema for schema in SCHEMAS}
_SCHEMA_BY_TYPE = {schema.record_type: schema for schema in SCHEMAS}


def encode(value: Any) -> Any:
    """Return `value` in a form that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, Network):
        return {"<network>": serialize_network(value)}
    if not dataclasses.is_dataclass(value):
        return map_container(encode, value)
    schema = _SCHEMA_BY_TYPE[type(value)]
    fields = {
        schema.keys[field.name]: encode(getattr(value, field.name))
        for field in dataclasses.fields(value)
    }
    return create_stored_record(schema.name, fields, schema.version)


def decode(value: Any) -> Any:
    """Invert `encode`, upgrading earlier versions. Raise `InputError` for an unmatched key."""
    match value:
        case {"<network>": (description, tensors)}:
            return deserialize_network(description, tensors)
        case {"<record>": name, "version": version, "fields": fields}:
            return _decode_record(name, version, fields)
    return map_container(decode, value)


def create_stored_record(name: str, fields: StoredFields, version: int = 1) -> dict[str, Any]:
    return {"<record>": name, "version": version, "fields": fields}


def require_keys(
    name: str, stored: Iterable[str], required: Iterable[str], optional: Iterable[str] = ()
) -> None:
    """Raise `InputError` unless the `stored` keys of the object called `name` are as expected."""
    stored, required = set(stored), set(required)
    if unknown := stored - required - set(optional):
        raise InputError(f"the stored {name} has the unknown key {min(unknown)!r}")
    if missing := required - stored:
        raise InputError(f"the stored {name} lacks the key {min(missing)!r}")


def map_container(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply `convert` to the items of a dict, list or tuple. Return any other value unchanged."""
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    return type(value)(map(convert, value)) if isinstance(value, list | tuple) else value


def _decode_record(name: str, version: int, fields: StoredFields) -> Any:
    schema = _SCHEMA_BY_NAME.get(name)
    if schema is None or version > schema.version:
        raise InputError(
            f"the stored record {name!r} (version {version}) is unknown: upgrade gatecut to open it"
        )
    for upgrade in schema.upgrades[version - 1 :]:
        fields = upgrade(fields)
    require_keys(f"record {name!r}", fields, schema.keys.values())
    return schema.record_type(**{name: decode(fields[key]) for name, key in schema.keys.items()})
