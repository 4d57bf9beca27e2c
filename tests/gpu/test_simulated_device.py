"""The simulated device catches what a real one would."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from realsys.models.cuda.transfer import Download, upload
from support.simulated_cuda import CUDA, environment, simulate
from support.tiny import make_model


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            return graph, function()
        finally:
            graph.capture_end()


def test_a_model_gives_the_cpu_s_logits_and_gradients():
    def run(device):
        model = make_model().to(device)
        logits = model(torch.tensor([[5, 6, 7]], device=device)).logits
        logits.square().sum().backward()
        assert logits.device == model.lm_head.weight.grad.device == device
        return logits.cpu(), model.lm_head.weight.grad.cpu()

    expected = run(torch.device("cpu"))
    with simulate():
        torch.testing.assert_close(run(CUDA), expected)


def test_a_device_mismatch_is_caught_in_every_thread():
    with simulate(), ThreadPoolExecutor(1) as pool:
        weight = torch.ones(3, 3, device="cuda")
        assert (weight * torch.tensor(2.0)).sum().item() == 18  # CUDA takes a CPU scalar
        for mistake in (lambda: weight @ torch.ones(3), lambda: torch.ones(3)[weight[0].long()]):
            with pytest.raises(RuntimeError, match="same device"):
                mistake()
            with pytest.raises(RuntimeError, match="same device"):
                pool.submit(mistake).result()
        with pytest.raises(TypeError, match="numpy"):
            weight.numpy()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "blocking",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[[0, 2]],
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: x.copy_(torch.ones(3), non_blocking=True),  # the source is not pinned
    ],
)
def test_a_blocking_copy_is_counted_by_its_line_and_refused_in_a_graph(blocking, inference):
    with simulate() as card, torch.inference_mode(inference):
        x = torch.ones(3, device="cuda")
        blocking(x)
        assert [where.partition(":")[0] for where in card.blocking] == ["test_simulated_device.py"]
        with pytest.raises(RuntimeError, match="captur"):
            capture(lambda: blocking(x))
        torch.cuda.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            blocking(x)


def test_a_queued_copy_does_not_block_and_holds_garbage_until_it_is_waited_for():
    with simulate() as card:
        download = Download(upload([1.0, 2.0], CUDA) * 2)
        assert not card.blocking and download._host.isnan().all()
        assert download.wait().tolist() == [2, 4]


def test_a_graph_follows_its_weights_in_place_and_is_caught_outliving_them():
    with simulate(), torch.no_grad():
        layer, x = torch.nn.Linear(2, 1, bias=False).cuda(), torch.ones(2, device="cuda")
        graph, y = capture(lambda: layer(x) + 1)
        layer.weight.fill_(3)
        graph.replay()
        assert y.item() == 7
        old, layer.weight.data = layer.weight.data, torch.zeros(1, 2, device="cuda")
        graph.replay()
        assert y.item() == 7  # it serves the old weights for as long as something else keeps them
        del old
        with pytest.raises(RuntimeError, match="freed"):
            graph.replay()


def test_memory_is_metered_and_limited_at_real_sizes_without_numbers():
    with simulate(memory=16 << 30, numbers=False) as card:
        x = torch.zeros(1 << 15, 1 << 15, device="cuda")
        assert (x @ x).relu().sum().item() == 0
        assert card.used == 4 << 30 and 0 <= card.peak - (12 << 30) < 1024
        with pytest.raises(torch.OutOfMemoryError):
            torch.cat([x] * 4)


def test_child_processes_get_a_device_of_their_own():
    script = "import torch; print(torch.ones(1).cuda().device, torch.cuda.mem_get_info()[1])"
    done = subprocess.run([sys.executable, "-c", script], env=environment(memory=4096), capture_output=True, text=True)
    assert done.stdout.split() == ["cuda:0", "4096"], done.stderr
