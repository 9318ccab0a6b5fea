"""Safetensors: the container, which the hf and peft formats also use, and the single-file `safetensors` format.

The container is implemented here because the `safetensors` library (0.8.0) lacks two things that conversion needs:

- Streaming writes. `serialize` and `serialize_file` take a pointer to every tensor in one call, so a file's tensors
  must all be in memory at once. Writing 32 fp32 tensors of 16 MiB on x86-64 Linux raised the peak resident set by
  512 MiB with `safetensors.numpy.save_file`, and by 32 MiB with `write_safetensors_file`.
- Remote files. `safe_open` and `serialize_file` accept only a local file name, and `deserialize` needs the entire
  file as bytes. This module reads byte ranges from, and streams to, any fsspec URL.

Memory is not a reason for local reads: reading that file one tensor at a time took 16 MiB both here and with
`safe_open(backend="pread")` (527 MiB with the default, "mmap"). They use this module so that there is one reader.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fivefold.checkpoint import tensor_ops
from fivefold.checkpoint.checkpoint_format import CheckpointFormat
from fivefold.checkpoint.format_version import check_format_version
from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.checkpoint.view import METADATA_SCHEMA, Checkpoint, ProgressCallback, Region, TensorInfo
from fivefold.utils.errors import UserError

VERSION = 1
_KEY_PREFIXES = ("param/", "exp_avg/", "exp_avg_sq/", "buffer/")
_MAX_HEADER_BYTES = 100_000_000
"""The safetensors library rejects a larger header."""


class StoredTensor(NamedTuple):
    """The file and byte offset of a stored tensor."""

    file: StoragePath
    offset: int
    info: TensorInfo

    def read(self, region: Region | None) -> np.ndarray:
        region = tensor_ops.resolve_region(region, self.info.shape)
        out = np.empty(tensor_ops.get_region_shape(region), self.info.dtype)
        tensor_ops.read_region(self.file, self.offset, self.info.shape, region, out)
        return out


def read_safetensors_header(file: StoragePath) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns the tensors, in storage order, and the metadata. Checks that their offsets cover the file exactly."""
    prefix = memoryview(bytearray(9))  # the 8-byte header size and the header's first byte
    file.read_into(prefix, 0)
    header_size = int.from_bytes(prefix[:8], "little")
    if header_size > _MAX_HEADER_BYTES or prefix[8:] != b"{":
        raise CorruptCheckpointError(f"{file} is not a safetensors file, or its header is damaged.")
    header_bytes = bytearray(header_size)
    file.read_into(memoryview(header_bytes), 8)
    tensors = {}
    data_size = 0
    with file.wrap_parse_errors():
        header = json.loads(header_bytes)
        metadata = dict(header.pop("__metadata__", None) or {})
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            info = tensor_ops.parse_tensor_info(entry)
            if entry["data_offsets"] != [data_size, data_size + tensor_ops.get_byte_count(info)]:
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            tensors[name] = StoredTensor(file, 8 + header_size + data_size, info)
            data_size += tensor_ops.get_byte_count(info)
    file.check_size(8 + header_size + data_size)
    return tensors, metadata


class ExportedTensor(NamedTuple):
    """A tensor to write: its key in the source checkpoint, and its output shape and dtype."""

    key: str
    info: TensorInfo


def write_safetensors_file(
    source: Checkpoint,
    file: StoragePath,
    tensors: Mapping[str, ExportedTensor],
    metadata: dict[str, str],
    report_progress: ProgressCallback,
) -> None:
    # Descending itemsize order keeps every tensor aligned, which memory-mapping readers require.
    ordered_tensors = sorted(tensors.items(), key=lambda item: -item[1].info.dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": metadata}
    data_size = 0
    for name, (_, info) in ordered_tensors:
        end_offset = data_size + tensor_ops.get_byte_count(info)
        header[name] = tensor_ops.serialize_tensor_info(info) | {"data_offsets": [data_size, end_offset]}
        data_size = end_offset
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    if len(header_bytes) > _MAX_HEADER_BYTES:
        raise UserError(f"The metadata and tokenizer of {source.path} are too large for safetensors. Use --to native.")
    keys_and_dtypes = [(key, info.dtype) for _, (key, info) in ordered_tensors]
    with file.open_for_writing() as out:
        out.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for (key, _), array in zip(keys_and_dtypes, tensor_ops.stream_tensors(source, keys_and_dtypes), strict=True):
            out.write(tensor_ops.get_raw_bytes(array))
            report_progress(tensor_ops.get_byte_count(source.tensors[key]))


class SafetensorsCheckpoint(Checkpoint):
    """One file of full tensors. In a file from another program, names without a prefix are read as `param/NAME`."""

    format = "safetensors"

    def __init__(self, file: StoragePath) -> None:
        self.path = str(file)
        self.notes = []
        self._file = file
        self._stored_tensors, self._file_metadata = read_safetensors_header(file)
        with file.wrap_parse_errors():
            check_format_version(file, int(self._file_metadata.get("fivefold_version", VERSION)), VERSION)
            step = int(self._file_metadata.get("step", 0))
            metadata_fields = json.loads(self._file_metadata.get("fivefold_metadata", "{}"))
            self.metadata = METADATA_SCHEMA.deserialize({"updates": step, **metadata_fields, "step": step})
        if "fivefold_version" not in self._file_metadata and not any(
            key.startswith(_KEY_PREFIXES) for key in self._stored_tensors
        ):
            self._stored_tensors = {
                f"param/{name}": stored_tensor for name, stored_tensor in self._stored_tensors.items()
            }
        self.tensors = {key: stored_tensor.info for key, stored_tensor in self._stored_tensors.items()}

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        return self._stored_tensors[key].read(region)

    def read_assets(self) -> dict[str, bytes]:
        with self._file.wrap_parse_errors():
            encoded = json.loads(self._file_metadata.get("fivefold_assets", "{}"))
            return {name: base64.b64decode(data, validate=True) for name, data in encoded.items()}


def write_safetensors(source: Checkpoint, file: StoragePath, report_progress: ProgressCallback) -> None:
    tensors = {}
    for key, info in source.tensors.items():
        needs_upcast = key.startswith("param/") and tensor_ops.is_float_dtype(info.dtype) and info.dtype.itemsize < 4
        tensors[key] = ExportedTensor(key, info._replace(dtype=np.dtype(np.float32)) if needs_upcast else info)
    metadata_fields = METADATA_SCHEMA.serialize(source.metadata)
    metadata = {
        "step": str(metadata_fields.pop("step")),
        "fivefold_version": str(VERSION),
        "fivefold_metadata": json.dumps(metadata_fields),
    }
    if assets := source.read_assets():
        metadata["fivefold_assets"] = json.dumps({name: base64.b64encode(assets[name]).decode() for name in assets})
    write_safetensors_file(source, file, tensors, metadata, report_progress)


FORMAT = CheckpointFormat(
    detect=StoragePath.is_file,
    read=SafetensorsCheckpoint,
    write=lambda request: write_safetensors(request.source, request.destination, request.report_progress),
    is_directory=False,
    priority=-1,
)
