import pytest
import torch

from realsys.models.dither import rounded
from support.simulated_cuda import real_or_simulated


def test_a_step_far_below_the_precision_is_kept_on_average_and_changes_few_weights():
    torch.manual_seed(0)
    start = (0.1 * torch.randn(300, 576)).bfloat16()
    assert torch.equal(rounded(start.float(), torch.bfloat16), start)
    step, before = 5e-6 * torch.randn(start.shape).sign(), start
    for count in range(1, 6):
        master = start.float() + count * step
        found = rounded(master, torch.bfloat16)
        kept, by_nearest = (
            ((x.float() - start.float()) * step).sum() / (count * step.square().sum())
            for x in (found, master.bfloat16())
        )
        assert kept == pytest.approx(1, abs=0.05) and by_nearest < 0.4
        assert (found != before).float().mean() < 0.06
        assert ((found.float() - master).abs() <= master.abs() / 128).all()
        before = found


def test_any_part_is_rounded_as_in_the_whole_on_any_device():
    master = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    master[:5] = torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan])
    whole = rounded(master, torch.bfloat16)
    assert torch.equal(whole[:5].view(torch.int16)[:4], master[:4].bfloat16().view(torch.int16)) and whole[4].isnan()
    with real_or_simulated() as device:
        for first, end in [(5, 5), (7, 4100), (70_001, 200_000)]:
            assert torch.equal(rounded(master[first:end].to(device), torch.bfloat16, first).cpu(), whole[first:end])
