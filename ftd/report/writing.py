"""Writes the page where the user asked."""

import os
from pathlib import Path

from ftd.durable import write_atomically
from ftd.errors import FtdError


def write_page(page: str, output: Path) -> None:
    """Replaces a file atomically, since a web server may be serving the last page."""
    try:
        if output.exists() and not output.is_file():
            output.write_text(page, encoding="utf-8")  # a pipe, or a folder and thus an error
            return
        target = Path(os.path.realpath(output))
        with write_atomically(target) as draft:
            draft.write(page.encode())
            if target.exists():
                os.fchmod(draft.fileno(), target.stat().st_mode)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FtdError(f"cannot write {output}: {error.strerror or error}") from None
