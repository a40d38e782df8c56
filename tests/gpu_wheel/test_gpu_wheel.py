"""`wrap` from the wheel for GPUs that .ci/long builds: its results on wgpu, and its memory and faults on the mock CUDA driver."""

import os
import subprocess
import sys

import pytest
import torch
from test_cuda import BIN, Machine
from test_wrap import assert_same_work, block, pair, step, volumes

MIB = 1 << 20
TRAINING = """
import torch, leanburn
layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.GELU(), torch.nn.Conv2d(16, 16, 3), torch.nn.MaxPool2d(2)]
batch = torch.randn(64, 3, 66, 66)
net = leanburn.wrap(torch.nn.Sequential(*layers), batch, "64 MiB", device="cuda", threads=8)
try:
    for _ in range(12):
        net(batch).sum().backward()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(("model", "shape"), [(block, (5, 3, 9, 11)), (volumes, (3, 2, 6, 4, 8))])
def test_a_model_on_a_gpu_gives_pytorchs_results(model, shape):
    torch.manual_seed(0)
    bare, net = pair(model(), torch.empty(shape), device="wgpu")
    for is_training in (True, False):
        bare.train(is_training), net.train(is_training)
        assert_same_work(bare, net, step(shape, input_gradient=True))


def train_on_the_mock(folder, **more):
    """What it prints, and the bytes that it has allocated on the card."""
    machine = Machine(folder)
    environment = os.environ | machine.environment | {"PATH": str(BIN.parent / "cuda/bin")} | more
    done = subprocess.run([sys.executable, "-c", TRAINING], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "panicked" not in done.stderr, done.stderr
    return done.stdout, sum(size for [size] in machine.calls("allocate"))


def test_all_threads_together_keep_to_the_cards_budget(tmp_path):
    printed, allocated = train_on_the_mock(tmp_path)
    assert not printed and 16 * MIB < allocated <= 64 * MIB


@pytest.mark.parametrize(("fault", "cause"), [("memory:1", "ran out of memory"), ("lost:30", "failed or was lost")])
def test_a_fault_of_the_card_is_an_exception_with_its_cause(tmp_path, fault, cause):
    assert cause in train_on_the_mock(tmp_path, MOCK_FAULT=fault)[0]
