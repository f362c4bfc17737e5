"""Writing a file whole or not at all."""

import os
import shutil
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """Give a file this content or, if that fails, leave it as it was. Its permissions and symbolic links stay."""
    path = path.resolve()
    draft = path.with_name(f".phidro-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                path.open("r+b").close()  # renaming alone would pass over a file that is read-only or locked
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
