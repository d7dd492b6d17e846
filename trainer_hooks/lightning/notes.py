"""What a job remembers of its logs and checkpoint files, in a small file beside them.

The state will not do: it is restored after the loggers open, and forgets the steps that were lost.
"""

import json
from collections.abc import Mapping

from lightning.fabric.utilities.cloud_io import get_filesystem

_MOST_NOTES = 256


class Notes:
    """Numbers by path, for one job in one folder. Only rank 0 writes."""

    def __init__(self, folder: str, job: str) -> None:
        self._folder, self._path = folder, f"{folder}/.ftd-{job}.json"
        self._files = get_filesystem(folder)

    def read(self) -> dict[str, int]:
        try:
            return dict(json.loads(self._files.cat_file(self._path)))
        except (FileNotFoundError, NotADirectoryError, ValueError):  # a fault may have torn it
            return {}

    def add(self, notes: Mapping[str, int]) -> None:
        kept = list((self.read() | dict(notes)).items())[-_MOST_NOTES:]
        self._files.makedirs(self._folder, exist_ok=True)
        self._files.pipe_file(self._path, json.dumps(kept).encode())
