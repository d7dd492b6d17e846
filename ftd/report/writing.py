"""Putting the page where the user asked."""

import os
import secrets
from pathlib import Path

from ftd.errors import FtdError


def write_page(page: str, output: Path) -> None:
    """A file appears whole or not at all, since a web server may be serving the last one."""
    try:
        if output.exists() and not output.is_file():
            output.write_text(page, encoding="utf-8")  # a pipe, or a folder and thus an error
            return
        target = Path(os.path.realpath(output))
        draft = target.with_name(f".ftd-report-{secrets.token_hex(8)}")
        try:
            draft.write_text(page, encoding="utf-8")
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FtdError(f"cannot write {output}: {error.strerror or error}") from None
