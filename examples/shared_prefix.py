"""Shared-prefix attention in plain PyTorch: all rows attend to one prompt, then each to its own tokens.

The two partial results are merged by their log-sum-exps, and the backend rewrites that merge.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_fused

ROWS, HEADS, WIDTH, PREFIX, OWN = 8, 4, 64, 256, 16


def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def shared_prefix_attention(q: Tensor, prefix_k: Tensor, prefix_v: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One query for each row. The prefix is [heads, length, width], and is read once for the whole batch."""
    shared, shared_sum = attend(q.transpose(0, 1), prefix_k, prefix_v)
    shared, shared_sum = shared.transpose(0, 1), shared_sum.T
    own, own_sum = attend(q[:, :, None], k, v)
    own, own_sum = own[:, :, 0], own_sum[:, :, 0]

    total = torch.logaddexp(shared_sum, own_sum)
    return shared * (shared_sum - total).exp()[..., None] + own * (own_sum - total).exp()[..., None]


def main() -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q = torch.randn(ROWS, HEADS, WIDTH)
        prefix = [torch.randn(HEADS, PREFIX, WIDTH) for _ in "kv"]
        own = [torch.randn(ROWS, HEADS, OWN, WIDTH) for _ in "kv"]

    with lora_fused.capture() as report:
        got = torch.compile(shared_prefix_attention, backend="lora_fused")(q, *prefix, *own)
    print(report)

    k, v = (
        torch.cat([first.expand(ROWS, -1, -1, -1), rest], 2) for first, rest in zip(prefix, own, strict=True)
    )
    want = F.scaled_dot_product_attention(q[:, :, None], k, v)[:, :, 0]
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)
    print(f"\nIt equals full attention, to {(got - want).abs().max():.0e}.")


if __name__ == "__main__":
    main()
