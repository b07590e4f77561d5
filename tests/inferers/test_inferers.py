import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.inferers import TiledInferer
from monai_ext.networks import ResidualUpscaler


@given(st.data(), st.sampled_from([2, 3]), st.integers(1, 2), st.integers(5, 20))
def test_tiles_give_the_whole_images_result_and_stay_small(data, axes, stride, tile):
    scale = data.draw(st.lists(st.integers(1, 3), min_size=axes, max_size=axes))
    sides = data.draw(st.lists(st.integers(1, 40 // axes**2 * 3), min_size=axes, max_size=axes))
    network, seen = ResidualUpscaler(axes, 2, scale, 4, 1, stride).eval(), []
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    image = torch.rand(1, 2, *(side * network.multiple for side in sides))
    with torch.no_grad():
        whole = network(image)
        network.register_forward_pre_hook(lambda _, inputs: seen.append(max(inputs[0].shape[2:])))
        torch.testing.assert_close(TiledInferer(scale, tile)(image, network), whole, atol=1e-4, rtol=1e-4)
    assert max(seen) <= tile + 2 * network.reach + 3 * network.multiple
