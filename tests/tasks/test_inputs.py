from hypothesis import given
from hypothesis import strategies as st

from monai_ext.utils.paths import casefold
from monai_ext.workflow.inputs import ImageInputs

PARTS = st.sampled_from(["a", "A", "_1", "_0", "_png", ".png", ".jpg", "/", "..", "b/"])


@given(st.lists(st.lists(PARTS, max_size=3).map("".join), max_size=6))
def test_every_input_gets_a_file_of_its_own(names):
    stems = ImageInputs.stems(["a.png", "a.png", "a_1.png", *names])
    assert len({casefold(stem) for stem in stems}) == len(stems)
    assert not any("/" in stem or stem.startswith(".") for stem in stems)
