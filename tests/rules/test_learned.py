import pytest
import torch

from ttt.rules.learned import convolve, read_then_write


@pytest.mark.parametrize("length", [1, 3, 4, 5, 8, 11])
def test_chunks_match_a_token_loop_with_gradients(length):
    torch.manual_seed(0)
    size, complete = 4, length // 4 * 4
    shapes = (length, 6), (length + 4, 5), (5, 1, 5), (5, 6)
    inputs = keys, targets, kernel, start = [torch.randn(s).double().requires_grad_() for s in shapes]

    reads, visible, written = [], start, start
    for t in range(length):
        reads.append(visible @ keys[t])
        near = [k for k in range(5) if (t + k - 2) // size == t // size]
        value = sum(kernel[:, 0, k] * targets[t + k - 2] for k in near)
        written = written + 0.3 * torch.outer(value, keys[t])
        if (t + 1) % size == 0:
            visible = written

    def with_gradients(read, delta):
        loss = read.square().sum() + delta.square().sum()
        return read, delta, torch.autograd.grad(loss, inputs, materialize_grads=True)

    values = convolve(targets[: complete + size].view(-1, size, 5), kernel)[:-1]
    actual = with_gradients(*read_then_write(keys, values, start, lr=0.3))
    torch.testing.assert_close(actual, with_gradients(torch.stack(reads), visible))
