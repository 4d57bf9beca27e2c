"""Workers that print without end, meet a full disk, or write slowly."""

import ctypes
import os
import pathlib
import signal
import time

import pytest

from realsys import Poll, Worker, WorkerFailed, WorkerGroup, command
from realsys.launch.activity import Activity
from realsys.launch.capped_log import MAX_LOG_BYTES
from support.control import running


class Noisy(Worker):
    @command
    def flood(self):
        for _ in range(1000):
            print(("x" * 99 + "\n") * 1000, end="")
        print("the end")

    @command
    def fill(self):
        self.poll = lambda: pathlib.Path("/dev/full").write_text("x")

    def poll(self):
        return Poll.IDLE


class SlowWriter(Worker):
    """Its `teardown` takes 3 s."""

    def configure(self, config):
        self.folder, self.way, self.activity = pathlib.Path(config["folder"]), config["way"], Activity()
        self.worker_process.report_progress(self.activity.progress)

    def teardown(self):
        draft = self.folder / ("checkpoints/.step_1.draft" if self.way == "holding the GIL" else "elsewhere")
        draft.mkdir(parents=True)
        if self.way == "holding the GIL":
            ctypes.PyDLL(None).system(f"for n in $(seq 30); do echo $n >> {draft}/weights; sleep 0.1; done".encode())
        else:
            with self.activity.watching(), open(draft / "weights", "wb", 0) as file:
                for _ in range(30 if self.way == "writing" else 3000):
                    time.sleep(0.1)
                    if self.way == "writing":
                        file.write(b"x")
        (self.folder / "saved").touch()


def test_a_flood_of_output_is_capped_in_the_log_and_on_the_terminal(control, tmp_path, capsys):
    controller = control(WorkerGroup("w", Noisy), log_dir=tmp_path / "logs")
    controller.request("w/0", "flood", timeout=60)
    controller.stop()
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "logs").iterdir()}
    assert sizes.keys() == {"w_0.log", "w_0.log.1"} and max(sizes.values()) <= MAX_LOG_BYTES
    assert "the end" in (tmp_path / "logs/w_0.log").read_text()
    shown = capsys.readouterr().out
    assert len(shown) < 3 << 20 and "too much output to show; the latest is in" in shown


def test_any_signal_stops_a_worker_cleanly_and_a_full_disk_causes_no_restart(control):
    controller = control(WorkerGroup("w", Noisy, on_failure="restart"))
    os.kill(running(controller, "w/0", 0).pid, signal.SIGUSR2)
    assert running(controller, "w/0", 1).error == "it received SIGUSR2"
    controller.submit("w/0", "fill")
    with pytest.raises(WorkerFailed, match="No space left"):
        controller.wait(60)
    assert controller.status()["w/0"].restarts == 1


@pytest.mark.parametrize("way", ["writing", "holding the GIL", "standing still"])
def test_a_stop_waits_for_a_write_while_it_advances(control, tmp_path, way):
    from realsys.runs.write_progress import WriteProgress

    config = {"folder": str(tmp_path), "way": way}
    controller = control(WorkerGroup("model_worker", SlowWriter, 1, config, stop_timeout=0.5))
    supervisor = controller.supervisor
    supervisor.last_progress["model_worker"] = WriteProgress(supervisor, str(tmp_path)).last_advance
    controller.stop()
    assert (tmp_path / "saved").exists() == (way != "standing still")
