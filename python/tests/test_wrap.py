import copy
import io
import re

import pytest
import torch
from torch import nn

import leanburn
from models import PpfFoldNet
from parity import uneven
from user_models import PointNet


def block():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 20, 3), nn.BatchNorm2d(20), nn.Tanh())


def volumes():
    """Large models here are smooth: among millions of ReLUs, rounding puts some on the other side of their kink."""
    down = [nn.Conv3d(2, 8, 3, padding=1), nn.BatchNorm3d(8), nn.SiLU(), nn.AvgPool3d(2)]
    return nn.Sequential(*down, nn.Conv3d(8, 16, 3, padding=1), nn.BatchNorm3d(16), nn.SiLU(), nn.ConvTranspose3d(16, 19, 2, 2))


def pair(model, example, **options):
    return copy.deepcopy(model), leanburn.wrap(model, example, **options)


def least_budget(model, example, **options):
    with pytest.raises(leanburn.BudgetError) as refusal:
        leanburn.wrap(model, example, budget="1 KiB", **options)
    return refusal.value.needed_bytes


def assert_same_work(bare, net, work):
    """`work` returns tensors. The models' gradients and buffers must then agree too."""
    found = []
    for model in (bare, net):
        torch.manual_seed(1)
        model.zero_grad()
        results = work(model)
        gradients = [parameter.grad for parameter in model.parameters()]
        groups = results, [gradient for gradient in gradients if gradient is not None], list(model.buffers())
        flat = [torch.cat([torch.ones(1) * 1e-20, *(tensor.detach().flatten().double() for tensor in group)]) for group in groups]
        found.append((flat, [gradient is None for gradient in gradients], [(tensor.shape, tensor.requires_grad) for tensor in results]))
    assert found[0][1:] == found[1][1:]
    for want, got in zip(found[0][0], found[1][0]):
        assert (got - want).norm() <= 2e-4 * want.norm()


def step(shape, input_gradient=False):
    def work(model):
        batch = uneven(*shape).requires_grad_(input_gradient)
        output = model(batch)
        (output * torch.randn(output.shape)).sum().backward()
        return [output, *[batch.grad] * input_gradient]

    return work


def test_it_shares_the_models_tensors_under_their_own_names():
    model = block()
    before, net = copy.deepcopy(model.state_dict()), leanburn.wrap(model, torch.empty(2, 3, 9, 9))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(ours is theirs for ours, theirs in zip([*net.parameters(), *net.buffers()], [*model.parameters(), *model.buffers()], strict=True))
    other = block().state_dict()
    nn.ModuleDict({"net": net}).load_state_dict({f"net.{name}": tensor for name, tensor in other.items()})
    torch.testing.assert_close(model.state_dict(), other, rtol=0, atol=0)


def test_modes_no_grad_and_other_batches():
    bare, net = pair(block(), torch.empty(4, 3, 9, 11))
    for shape in [(4, 3, 9, 11), (1, 3, 9, 11), (7, 3, 9, 11), (3, 3, 12, 6)]:
        for is_training in (True, False):
            bare.train(is_training), net.train(is_training)
            assert_same_work(bare, net, step(shape))
            for quiet in (torch.no_grad(), torch.inference_mode()):
                assert_same_work(bare, net, quiet(lambda model, shape=shape: [model(uneven(*shape))]))


def test_a_layers_own_mode_and_settings_count():
    bare, net = pair(model := block(), torch.empty(4, 3, 9, 9))
    for each in (bare, model):
        each[1].eval()
        each[4].momentum = 0.6
    assert_same_work(bare, net, step((4, 3, 9, 9)))


class Scaled(nn.Module):
    def __init__(self, of_length=lambda _: 1):
        super().__init__()
        self.layer, self.gain, self.of_length = nn.Linear(4, 3), 2.0, of_length
        self.register_buffer("offset", torch.ones(3), persistent=False)

    def forward(self, x):
        return (self.layer(x.view(len(x), 4)) * self.gain + self.offset) * self.of_length(len(x))


def test_attributes_and_buffers_outside_the_state_may_change():
    model, batch = Scaled(), torch.randn(5, 2, 2)
    net = leanburn.wrap(model, batch[:3])
    for change in (lambda: None, lambda: setattr(model, "gain", 3.0), lambda: setattr(net, "gain", 4.0), lambda: model.offset.add_(1)):
        change()
        torch.testing.assert_close(net(batch), model(batch))
    assert model.gain == 4


@pytest.mark.parametrize("of_length", [lambda length: 1 / length, lambda length: torch.tensor(float(length))])
def test_a_model_that_computes_with_the_batchs_length_takes_no_other(of_length):
    model, batch = Scaled(of_length), torch.randn(5, 4)
    net = leanburn.wrap(model, batch)
    torch.testing.assert_close(net(batch), model(batch))
    with pytest.raises(ValueError, match="input: it has 3 samples, but .* length of its batch"):
        net(batch[:3])


@pytest.mark.parametrize("frozen", [[0, 1], [3, 4], [0, 1, 3, 4]])
def test_frozen_parameters_and_the_inputs_gradient(frozen):
    bare, net = pair(model := block(), torch.empty(4, 3, 9, 9))
    for place in frozen:
        bare[place].requires_grad_(False), model[place].requires_grad_(False)
    assert_same_work(bare, net, step((4, 3, 9, 9), input_gradient=True))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (volumes, (1, 2, 48, 32, 32)),
        (lambda: PointNet(5, (24, 70), dropout=0), (9, 3, 131)),
        (lambda: PpfFoldNet(96, 9), (7, 150, 4)),
    ],
)
def test_the_least_budget_gives_the_same_answer(build, shape, tmp_path_factory):
    model, example = build(), torch.empty(shape, requires_grad=True)
    budget = least_budget(model, example)
    with pytest.raises(leanburn.BudgetError, match=f'budget: .* smallest that works is "{budget >> 20} MiB"'):
        leanburn.wrap(model, example, budget=budget - 2**20)
    assert_same_work(*pair(model, example, budget=budget), step(shape, input_gradient=True))


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head, self.spare = block(), nn.Linear(20, 3), nn.Linear(20, 1)

    def forward(self, left, right, *, weight, scale=1.0):
        both = (self.features(left) - self.features(right)).mean((2, 3)) * weight[:, None]
        return {"logits": self.head(both) * scale, "rest": (self.spare(both)[:, 0], None), "maps": right * 2}


@pytest.mark.parametrize("used", [["logits"], ["logits", "maps"]])
def test_several_inputs_and_outputs(used):
    def work(model):
        left, right, weight = uneven(5, 3, 8, 8), uneven(5, 3, 8, 8).requires_grad_(), torch.rand(5, requires_grad=True)
        output = model(left, right, weight=weight, scale=3.0)
        sum(output[name].square().sum() for name in used).backward()
        assert output["rest"][1] is None
        return [output["logits"], output["rest"][0], output["maps"], right.grad, weight.grad]

    assert_same_work(*pair(Siamese(), {"left": torch.empty(2, 3, 8, 8), "right": torch.empty(2, 3, 8, 8), "weight": torch.empty(2)}), work)


@pytest.mark.parametrize("is_tight", [False, True])
def test_two_calls_before_one_backward_and_two_backwards_of_one_call(is_tight):
    def work(model):
        first, second = model(uneven(6, 3, 64, 64)), model(uneven(6, 3, 64, 64) * 2)
        (first * torch.randn(first.shape)).sum().backward(retain_graph=True)
        (first * second).sum().backward()
        return [first, second]

    model, example = block(), torch.empty(6, 3, 64, 64)
    assert_same_work(*pair(model, example, budget=least_budget(model, example) + 2**20 if is_tight else None), work)


@pytest.mark.parametrize(
    "view", [lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x.mT, lambda x: x[:, :1].expand_as(x), lambda x: x[1:, :, ::2]]
)
@pytest.mark.filterwarnings("error")
def test_strided_batches_and_weights(view):
    bare, net = pair(block().to(memory_format=torch.channels_last), torch.empty(2, 3, 10, 10))

    def work(model):
        output = model(view(uneven(4, 3, 10, 10)))
        output.sum(0)[:, 1].square().sum().backward()
        return [output]

    assert_same_work(bare, net, work)


def test_dropout_follows_the_seed_and_has_one_mask_in_both_passes():
    net = leanburn.wrap(nn.Sequential(nn.Linear(50, 50), nn.Dropout(0.5)), batch := torch.randn(40, 50))
    outputs = [(torch.manual_seed(seed), net(batch))[1] for seed in (1, 1, 2)]
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])
    outputs[0].sum().backward()
    torch.testing.assert_close(next(net.children()).bias.grad, 2.0 * (outputs[0] != 0).sum(0))


def test_spilling_gives_the_same_answer(request):
    # The temporary folder may be a tmpfs.
    folder, example = request.config.cache.mkdir("spill"), torch.empty(24, 3, 96, 96)
    layers = [layer for width in (3, 64, 64) for layer in (nn.Conv2d(width, 64, 5), nn.BatchNorm2d(64), nn.Tanh())]
    model = nn.Sequential(*layers, nn.AvgPool2d(8))
    bare, net = pair(model, example, budget="48 MiB", spill=folder)
    summary = leanburn.summary(net, example)
    assert summary.peak_bytes <= 48 << 20 and summary.spilled_bytes > 0
    assert_same_work(bare, net, step(example.shape))


def test_a_copy_has_tensors_of_its_own():
    net, file = leanburn.wrap(model := block(), batch := uneven(4, 3, 9, 9)).eval(), io.BytesIO()
    torch.save(net, file)
    copies, expected = [copy.deepcopy(net), torch.load(io.BytesIO(file.getvalue()), weights_only=False)], model(batch)
    model[0].weight.data.zero_()
    for other in copies:
        torch.testing.assert_close(other(batch), expected)
        other(batch).sum().backward()
        assert next(other.parameters()).grad is not None and model[0].weight.grad is None


@pytest.mark.parametrize("changed", ["weight", "input"])
def test_a_change_between_the_passes_is_caught(changed):
    net = leanburn.wrap(model := block(), batch := uneven(4, 3, 9, 9))
    loss = net(batch).sum()
    with torch.no_grad():
        {"weight": model[3].weight, "input": batch}[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (torch.zeros(2, 3, 9, 9, dtype=torch.float64), TypeError, "input: expected float32, found torch.float64"),
        (torch.zeros(2, 3, 9, 9).numpy(), TypeError, "input: expected a tensor, found ndarray"),
        (torch.zeros(0, 3, 9, 9), ValueError, "input: expected a batch"),
        (torch.zeros(2, 3, 9, 9, device="meta"), ValueError, "input: it is on the meta device"),
        (torch.zeros(2, 4, 9, 9), ValueError, "input of [2, 4, 9, 9]"),
        (torch.zeros(1, 3, 3, 3), ValueError, "input: a batch of 1 gives BatchNorm one value"),
    ],
)
def test_a_wrong_batch_is_named_and_changes_nothing(batch, error, message):
    bare, net = pair(block(), torch.empty(2, 3, 9, 9))
    with pytest.raises(error, match=re.escape(message)):
        net(batch)
    assert_same_work(bare, net, step((3, 3, 9, 9)))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"budget": "plenty"}, ValueError),
        ({"budget": -1}, ValueError),
        ({"budget": [1]}, TypeError),
        ({"threads": 0}, ValueError),
        ({"threads": 1.5}, TypeError),
        ({"device": "tpu"}, ValueError),
        ({"spill": "no/such/folder"}, ValueError),
    ],
)
def test_a_wrong_option_is_named(options, error):
    with pytest.raises(error, match=f"^{next(iter(options))}: "):
        leanburn.wrap(block(), torch.empty(2, 3, 9, 9), **options)


def test_a_model_that_cannot_run_is_refused_with_its_layers():
    class Mixing(nn.Linear):
        def forward(self, batch):
            return super().forward(batch - batch.mean(0))

    with pytest.raises(ValueError, match=r"(?s)^model: .*mean.*mixes the samples"):
        leanburn.wrap(Mixing(3, 3), torch.empty(4, 3))
    with pytest.raises(TypeError, match=r"model: its weight is torch\.float64"):
        leanburn.wrap(nn.Linear(3, 3).double(), torch.empty(4, 3))


def test_an_example_on_the_meta_device_may_be_larger_than_the_memory():
    model = nn.Sequential(block(), nn.AdaptiveAvgPool2d(1))
    summary = leanburn.summary(model, torch.empty(10_000, 3, 512, 512, device="meta"), budget="256 MiB")
    assert summary.pytorch_saved_bytes > 2**38 and summary.peak_bytes <= 256 << 20


def test_summary_counts_what_pytorch_saves_and_prints_in_80_columns():
    model, batch, saved = block(), uneven(16, 3, 40, 40), {}
    model.add_module("<b>", nn.Conv2d(20, 2, 1))
    model[0].requires_grad_(False)
    summary, weights = leanburn.summary(model, batch), {tensor.data_ptr() for tensor in model.state_dict().values()}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.setdefault(tensor.data_ptr(), tensor), lambda tensor: tensor):
        model(batch)
    assert summary.pytorch_saved_bytes == pytest.approx(sum(tensor.nbytes for place, tensor in saved.items() if place not in weights), rel=1e-3)
    assert summary.pytorch_saved_bytes == sum(row["pytorch_saved_bytes"] for row in summary.rows)
    assert summary.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert [row["name"] for row in summary.rows] == [name for name, _ in model.named_children()]
    assert [summary.rows[3][key] for key in ("shape", "parameters", "output_bytes")] == [[16, 20, 38, 38], 1460, 16 * 20 * 38 * 38 * 4]
    assert [row["gradient_bytes"] for row in summary.rows[:2]] == [0, 64]
    assert max(map(len, str(summary).splitlines())) <= 80 and "16x20x38x38" in str(summary)
    assert "&lt;b&gt;" in summary._repr_html_() and "<b>" not in summary._repr_html_()
