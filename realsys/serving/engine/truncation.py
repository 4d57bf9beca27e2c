"""Top-k and top-p as a threshold: a token is kept if its probability is at least that, so ties are kept together."""

from collections.abc import Callable

import torch
from torch import Tensor

from realsys.models.cuda.thresholds import thresholds_by_search
from realsys.models.trial import check_close, passes_trial

_SHORTLIST = 1024  # this many top tokens nearly always cover top-p's probability mass


def thresholds_by_sorting(probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's lowest kept probability, under top-k and then top-p. `top_k` and `top_p` are [rows, 1]."""
    size = probabilities.shape[1]
    keeps_all = (top_k == size) & (top_p >= 1)
    most = int(top_k.masked_fill(keeps_all, 1).max())
    for count in (min(most, _SHORTLIST), most):  # a full sort takes longer than a forward pass
        ranked = probabilities.topk(count).values
        sums = (ranked * (torch.arange(count, device=ranked.device) < top_k)).cumsum(-1)
        wanted = top_p * torch.where(top_k <= count, sums[:, -1:], 1.0)
        if (keeps_all | (top_k <= count) | ((top_k == size) & (sums[:, -1:] >= wanted))).all():
            break
    last_kept = (sums[:, :-1] < wanted).sum(-1, keepdim=True)
    return ranked.gather(1, last_kept).masked_fill_(keeps_all, 0)


def choose_thresholds(vocabulary: int, device: torch.device) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def trial() -> None:
        logits = 4 * torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0))
        top_k = torch.tensor([[vocabulary], [vocabulary], [7], [20.0]]).clamp(max=vocabulary)
        given = logits.softmax(-1), top_k, torch.tensor([[1], [0.6], [1], [0.8]])
        found = thresholds_by_search(*(each.to(device) for each in given))
        check_close(found, thresholds_by_sorting(*given).to(device), 1e-6)

    if device.type == "cuda" and passes_trial("the top-k and top-p kernel", "they sort the probabilities", trial):
        return thresholds_by_search
    return thresholds_by_sorting
