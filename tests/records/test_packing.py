import pytest
import torch
import torch.nn.functional as F

from ttt.records.packing import Packed, pack_directions, rounded, unpack_directions


@pytest.mark.parametrize(("tokens", "width"), [(1, 8), (3, 48), (300, 96)])
def test_each_key_comes_back_as_its_nearest_level(tokens, width):
    torch.manual_seed(0)
    keys = (torch.randn(tokens, 2, width) ** 3).bfloat16()
    keys[0, 0] = 0
    packed = Packed.of(keys)
    groups = keys.float().view(*packed.scales.shape, -1)
    largest = groups.abs().amax(-1, keepdim=True)
    steps = (15 * (groups.abs() / largest).nan_to_num().sqrt()).round() / 15
    torch.testing.assert_close(packed[:], (groups.sign() * steps**2 * largest).flatten(-2))
    assert torch.equal(packed[1:3], packed[:][1:3])
    assert 8 * packed.bits.numel() == 5 * keys.numel()


def test_a_width_that_fills_no_byte_is_left_whole():
    keys = torch.randn(3, 2, 12).bfloat16()
    assert torch.equal(rounded(keys), keys)


def test_directions_are_rounded_once_only():
    torch.manual_seed(0)
    values = F.normalize(torch.randn(500, 576), dim=-1).half()
    once = unpack_directions(codes := pack_directions(values))
    assert (once.float() * values).sum(-1).min() > 0.999
    assert torch.equal(pack_directions(once), codes)
