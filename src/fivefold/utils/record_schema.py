"""Explicit serialization schemas, so that renaming a Python field cannot change a stored or printed key."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any


class RecordSchema[Record]:
    """Maps the fields of a dataclass or NamedTuple to their serialized keys.

    `keys` maps each field name to its key. Every field must be in `keys` or in `excluded`, so a field that is added
    or renamed without a decision about its key raises TypeError at import.
    """

    def __init__(self, record_type: type[Record], keys: Mapping[str, str], excluded: Collection[str] = ()) -> None:
        mismatched_fields = set(_get_field_names(record_type)) ^ {*keys, *excluded}
        if mismatched_fields:
            raise TypeError(f"the schema of {record_type.__name__} does not match fields {sorted(mismatched_fields)}")
        self.record_type = record_type
        self.keys = dict(keys)
        self.excluded = tuple(excluded)
        self._fields_by_key = {key: field_name for field_name, key in keys.items()}

    def serialize(self, record: Record) -> dict[str, Any]:
        """Return deep copies of the field values, by key. Nested records are not converted."""
        if type(record) is not self.record_type:  # a subclass's fields would be dropped
            raise TypeError(f"the schema of {self.record_type.__name__} cannot serialize a {type(record).__name__}")
        return {key: copy.deepcopy(getattr(record, field_name)) for field_name, key in self.keys.items()}

    def deserialize(self, serialized: Mapping[str, Any]) -> Record:
        """Build a record. A missing key takes its field's default, and an unknown key raises TypeError."""
        unknown_keys = serialized.keys() - self._fields_by_key.keys()
        if unknown_keys:
            raise TypeError(f"{self.record_type.__name__} has no keys {sorted(unknown_keys)}")
        return self.record_type(**{self._fields_by_key[key]: value for key, value in serialized.items()})


def _get_field_names(record_type: Any) -> list[str]:
    if dataclasses.is_dataclass(record_type):
        return [field.name for field in dataclasses.fields(record_type)]
    return list(record_type._fields)
