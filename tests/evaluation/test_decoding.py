import pytest
import torch

from tests.helpers import SLIDING, stock
from ttt.evaluation.decoding import builds_a_square, without_cudnn_attention


@pytest.mark.parametrize(
    ("device", "generation", "dtype", "settings", "expected"),
    [
        ("cpu", None, torch.float32, {}, False),
        ("cpu", None, torch.float32, SLIDING, True),
        ("cuda", 9, torch.bfloat16, {}, False),
        ("cuda", 9, torch.float32, {}, True),
        ("cuda", 7, torch.float16, {}, True),
    ],
)
def test_a_prompt_is_read_in_pieces_where_no_fused_kernel_takes_it(
    monkeypatch, device, generation, dtype, settings, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    assert builds_a_square(stock("qwen3", **settings).config, torch.device(device), dtype) == expected


def test_cudnn_attention_comes_back():
    with without_cudnn_attention():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
