"""The package in its user's process: imports, memory, signals, threads and forks."""

import subprocess
import sys

import pytest

from support import ROOT, command


def test_nothing_but_wrap_and_summary_imports_pytorch(script):
    script(f"""
        import leanburn
        assert not {{"torch", "numpy"}} & set(sys.modules)
        assert leanburn.ops.list_max([leanburn.read_scan({str(ROOT / "data/aerial.ply")!r}).points]).shape[1] == 3
        assert "torch" not in sys.modules
        assert all(hasattr(leanburn, name) for name in leanburn.__all__)
    """)


def test_the_commands_keep_to_their_smallest_budget(tmp_path):
    line = "train --config pointcloud.toml --set train.steps=2 --set train.batch=4 --set memory.budget="
    least = command(f"{line}1", tmp_path, exit_status=2)["needed_bytes"]
    assert command(f"{line}{least}", tmp_path)["peak_rss_bytes"] <= least
    rows = command("leanburn bench --config pointcloud.toml --input 2,40,4 --chunks 1 --runs 1", tmp_path)["rows"]
    assert len(rows) > 1 and all(row["peak_rss_bytes"] <= row["predicted_peak_bytes"] for row in rows)


@pytest.mark.parametrize("calls", [1, 3])
def test_a_step_keeps_to_its_budget(script, calls):
    script(f"""
        import torch, leanburn
        from support import growth
        from user_models import ResNet
        batch, budget = torch.randn(48, 3, 128, 128), 48 << 20
        net = leanburn.wrap(ResNet(10, width=16), batch, budget=budget)
        assert leanburn.summary(net, batch).pytorch_saved_bytes > 1.5 * budget
        # PyTorch's own first backward pass maps its code in.
        torch.ones(2, requires_grad=True).square().sum().backward()

        def steps():
            for _ in range(2):
                net.zero_grad()
                sum(net(batch).square().sum() for _ in range({calls})).backward()

        grown = growth(steps)
        assert budget / 2 < grown <= budget, grown / 2**20
    """)


def test_contiguous_memory_is_not_copied_and_the_cache_can_be_emptied(script):
    script("""
        import numpy as np, leanburn
        from support import growth, status
        mask = np.ones((1, 400, 512, 512), "f4")
        leanburn.ops.window_count(mask[:, :1], 40)
        assert growth(lambda: leanburn.ops.window_count(mask, 40)) < mask.nbytes / 20
        before = status("VmRSS")
        assert growth(lambda: leanburn.ops.list_max([mask] * 3)) < 1.3 * mask.nbytes
        leanburn.empty_cache()
        assert status("VmRSS") < before + mask.nbytes / 20
    """)


def test_other_threads_run_meanwhile_and_ctrl_c_stops_the_work(script):
    script("""
        import os, signal, threading, time, torch, leanburn
        from torch import nn
        model = nn.Sequential(*[layer for _ in range(8) for layer in (nn.Conv2d(64, 64, 5, padding=2), nn.BatchNorm2d(64))], nn.AdaptiveAvgPool2d(1))
        # Hours of work, so the script ends only if another thread gets to send the signal, and the work stops.
        batch = torch.randn(1, 64, 64, 64).expand(100_000, -1, -1, -1)
        net, started = leanburn.wrap(model, batch, budget="256 MiB"), time.process_time()

        def interrupt():
            while time.process_time() < started + 2:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        # A shell's background job starts with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            net(batch)
        except KeyboardInterrupt:
            assert model[1].num_batches_tracked == 0 and net(torch.randn(2, 64, 64, 64)).isfinite().all()
        else:
            sys.exit("it went on")
    """)


def test_forked_workers_do_not_hang_while_the_parent_computes(script):
    script("""
        import threading, torch, leanburn
        maps, is_done = torch.randn(8, 300, 300), threading.Event()
        expected = maps.amax(0)

        def keep_busy():
            while not is_done.is_set():
                assert torch.equal(leanburn.ops.list_max(list(maps)), expected)

        threads = [threading.Thread(target=keep_busy, daemon=True) for _ in range(2)]
        [thread.start() for thread in threads]
        for _ in range(10):
            loader = torch.utils.data.DataLoader(maps, 8, num_workers=2, collate_fn=leanburn.ops.list_max, multiprocessing_context="fork")
            assert torch.equal(next(iter(loader)), expected)
        assert all(thread.is_alive() for thread in threads)
        is_done.set()
        [thread.join() for thread in threads]
    """)


@pytest.mark.parametrize("module", ["leanburn.ops", "leanburn._autograd", "numpy.ma"])
def test_a_fork_during_another_threads_first_call_does_not_hang(script, module):
    script(f"""
        import os, signal, threading, time, torch, leanburn
        from importlib.machinery import PathFinder
        is_importing = threading.Event()

        class SlowImport:
            def find_spec(self, name, *_):
                if name == {module!r}:
                    spec = PathFinder.find_spec(name, *_)
                    run = spec.loader.exec_module
                    spec.loader.exec_module = lambda found: (is_importing.set(), time.sleep(0.5), run(found))
                    return spec

        def call():
            assert leanburn.ops.list_max([torch.ones(3)]).sum() == 3
            is_importing.set()

        sys.meta_path.insert(0, SlowImport())
        threading.Thread(target=call).start()
        is_importing.wait()
        if os.fork() == 0:
            signal.alarm(60)
            call()
            os._exit(0)
        assert os.wait()[1] == 0
    """)


def test_a_panic_is_an_exception_and_the_next_call_works(script):
    script("""
        import numpy as np, pytest, leanburn
        from leanburn import _native
        sets = ("a", np.zeros((1, 2, 3), "f4"))
        _, pullback = _native.chamfer(sets, sets, 1)
        with pytest.raises(RuntimeError, match="internal error"):
            # Without the inputs that it reads again.
            pullback.apply(("gradient", np.ones(1, "f4")), [], 1)
        assert leanburn.ops.chamfer(sets[1], sets[1] + 1) == 6
    """)


def test_the_rss_is_flat_over_a_thousand_steps(script):
    script("""
        import torch, leanburn
        from support import status
        from user_models import ResNet
        net, sizes = leanburn.wrap(ResNet(12, width=4, blocks=(1, 1)), torch.empty(8, 3, 32, 32), budget="16 MiB"), []
        optimizer = torch.optim.Adam(net.parameters())
        for step in range(1100):
            output = net(torch.randn(8 - step % 3, 3, 32, 32)).reshape(-1, 4, 3)
            leanburn.ops.chamfer(leanburn.ops.list_max([output, -output]), torch.rand_like(output)).backward()
            optimizer.step(), optimizer.zero_grad()
            sizes.append(status("VmRSS"))
        assert sizes[-1] < sizes[99] + 2**20, (sizes[99], sizes[-1])
    """)


@pytest.mark.slow
def test_the_full_ppf_foldnet_batch_steps_in_its_budget(script):
    script(
        """
        import torch, leanburn
        from models import PpfFoldNet
        from support import growth
        net, batch = leanburn.wrap(PpfFoldNet(), torch.empty(2, 1024, 4), budget="256 MiB"), torch.rand(2048, 1024, 4)
        grown = growth(lambda: leanburn.ops.chamfer(net(batch), batch).backward())
        # The batch was there before. That leaves the output, and the gradients of both.
        assert grown <= (256 << 20) + 3 * batch.nbytes, grown / 2**20
        assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
        """,
        timeout=900,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppf_foldnet", "voxel_block", "running_max", "gan_summary", "window_count"])
def test_the_examples_run_and_both_ways_agree(name, tmp_path):
    done = subprocess.run([sys.executable, ROOT / f"examples/python/{name}.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and done.stdout.count("peak RSS") == 2, done.stdout + done.stderr
