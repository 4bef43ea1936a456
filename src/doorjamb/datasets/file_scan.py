"""Finding the image files below a directory, and counting what is skipped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from doorjamb.exceptions import InputError
from doorjamb.utils.image_io import IMAGE_SUFFIXES, has_multiple_frames

SYSTEM_NAMES = frozenset({".ds_store", "thumbs.db", "desktop.ini", "__macosx"})
MAX_EXAMPLES = 3


class DirectoryScan:
    """The sorted image files below `root`, following symbolic links. Other entries are recorded as skipped."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._skipped: dict[str, list[Path]] = defaultdict(list)
        self._visited: set[tuple[str, Path]] = set()
        try:
            self.paths = sorted(self._walk_directory(root, (root.resolve(),)))
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error

    def record_skipped(self, description: str, paths: Iterable[Path]) -> None:
        self._skipped[description] += paths

    def describe_skipped(self) -> tuple[str, ...]:
        return tuple(
            f"Skipped {len(paths):,} {description}: {_format_examples(path.relative_to(self.root) for path in paths)}."
            for description, paths in self._skipped.items()
            if paths
        )

    def _walk_directory(self, directory: Path, real_ancestors: tuple[Path, ...]) -> Iterator[Path]:
        for path in sorted(directory.iterdir()):
            if path.name.lower() in SYSTEM_NAMES or path.name.startswith("._"):
                continue
            if path.name.startswith("."):
                self.record_skipped("hidden file(s) or directories", [path])
            elif path.is_dir():
                real_path = path.resolve()
                if self._is_repeated(path, real_path, real_ancestors):
                    self.record_skipped("symbolic link(s) that loop or repeat a directory", [path])
                else:
                    yield from self._walk_directory(path, (*real_ancestors, real_path))
            elif not path.is_file():
                self.record_skipped("broken link(s) or special file(s)", [path])
            elif path.suffix.lower() not in IMAGE_SUFFIXES:
                self.record_skipped("file(s) without the extension of a supported image format", [path])
            else:
                yield path

    def _is_repeated(self, path: Path, real_path: Path, real_ancestors: tuple[Path, ...]) -> bool:
        """Whether `path` closes a loop, or is also reached another way below the same child of `root`."""
        if any(ancestor.is_relative_to(real_path) for ancestor in real_ancestors):
            return True
        if path.is_symlink() and len(real_ancestors) > 1 and real_path.is_relative_to(real_ancestors[1]):
            return True
        key = (path.relative_to(self.root).parts[0], real_path)
        is_visited = key in self._visited
        self._visited.add(key)
        return is_visited


def describe_multi_frame_files(paths: Iterable[Path]) -> tuple[str, ...]:
    if not (names := [path.name for path in paths if has_multiple_frames(path)]):
        return ()
    return (f"Only the first frame of {len(names):,} multi-frame file(s) was read: {_format_examples(names)}.",)


def _format_examples(paths: Iterable[Path | str]) -> str:
    names = [str(path).encode(errors="replace").decode() for path in paths]
    return ", ".join(names[:MAX_EXAMPLES]) + (" and others" if len(names) > MAX_EXAMPLES else "")
