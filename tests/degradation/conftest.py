import pytest

from monai_ext.degradation import compiled


@pytest.fixture(params=["numba", "torch"])
def either_way(request, monkeypatch):
    """With the compiled loops, and as for a user who has no numba."""
    if request.param == "torch":
        monkeypatch.setattr(compiled, "load", lambda: None)
    else:
        assert compiled.load()
