"""Other people's configuration files, which are read from beside the project and never copied into it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def shared(folder, pattern):
    """Test parameters: the matching paths, or one skip where the folder is absent."""
    paths = sorted((SHARED / folder).glob(pattern))
    skip = pytest.mark.skip(reason=f"the reference files are not in ../shared/{folder}")
    return [pytest.param(path, id=path.name) for path in paths] or [pytest.param(None, marks=skip)]
