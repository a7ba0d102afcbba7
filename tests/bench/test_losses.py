import pytest
import torch

from perf.bench import losses
from perf.workload.settings import LOSS_CHUNK_TOKENS


@pytest.mark.parametrize("name", ["chunked", "fused"])
def test_a_loss_in_chunks_is_the_plain_one(name):
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 30, dtype=torch.float32).requires_grad_(False)
    hidden = torch.randn(2 * LOSS_CHUNK_TOKENS + 7, 8, requires_grad=True)
    labels = torch.randint(30, hidden.shape[:1])
    both = losses.BY_NAME[name](hidden, head, labels), losses.plain(head(hidden), head, labels)
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(300 * loss, hidden) for loss in both))
