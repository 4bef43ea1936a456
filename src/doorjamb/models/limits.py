"""Size and memory limits for untrusted model files."""

import io
import zipfile
from contextlib import AbstractContextManager
from pathlib import Path

from doorjamb.exceptions import InputError
from doorjamb.utils.memory import limit_memory

MAX_WEIGHT_BYTES, MAX_UNPACKED_BYTES = 2**33, 2**31
MEMORY_PER_FILE_BYTE = 8  # compressed, decompressed, parsed, and widened from half precision


def limit_loading_memory(*files: Path) -> AbstractContextManager:
    """Limit allocations in proportion to the size of `files`, because a small file can describe a huge tensor."""
    if (size := sum(file.stat().st_size for file in files if file.is_file())) > MAX_WEIGHT_BYTES:
        raise InputError(f"{files[0]} is larger than the limit of {MAX_WEIGHT_BYTES >> 30} GiB.")
    return limit_memory(MEMORY_PER_FILE_BYTE * size, str(files[0]))


def open_archive(file: Path | io.BytesIO, path: Path) -> zipfile.ZipFile:
    """Open `file` as a zip archive of at most `MAX_UNPACKED_BYTES`. Errors name `path`."""
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}.") from error
    if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
    return archive
