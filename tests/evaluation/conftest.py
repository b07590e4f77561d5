import pytest

from monai_ext.evaluation import paper

BLANK = {"svg": b'<svg xmlns="http://www.w3.org/2000/svg"/>'}


@pytest.fixture(autouse=True)
def _blank_figures(request, monkeypatch):
    """Drawing them takes seconds. These two files keep them, for the usual scores and for missing ones."""
    if request.path.name not in ("test_paper.py", "test_partly_drawn.py"):
        monkeypatch.setattr(paper, "cases_figure", lambda *_, **__: BLANK)
        monkeypatch.setattr(paper, "bland_altman_figure", lambda *_: BLANK)
