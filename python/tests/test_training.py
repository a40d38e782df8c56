"""Twenty steps of a wrapped model, in the user's own loop, against the bare model's."""

import copy

import pytest
import torch
import torch.nn.functional as F

import leanburn
from models import Dcgan
from parity import uneven
from user_models import ResNet, UNet3d

STEPS = 20


def in_least_budget(model, example):
    with pytest.raises(leanburn.BudgetError) as refusal:
        leanburn.wrap(model, example, budget=1)
    return leanburn.wrap(model, example, budget=refusal.value.needed_bytes)


def accumulating(model, _):
    """What gradient accumulation computes."""
    return lambda batch: torch.cat([model(part) for part in batch.chunk(2)])


def classifier_steps(model, batches, wrap):
    """At a higher rate the jolted runs part ways, and their drift would allow anything."""
    net, optimizer, losses = wrap(model, batches[0][0]), torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), []
    for batch, labels in batches:
        optimizer.zero_grad()
        losses.append(F.cross_entropy(net(batch), labels))
        losses[-1].backward()
        optimizer.step()
    return losses


def gan_steps(model, batches, wrap):
    generate, judge = wrap(model.generator, batches[0][1]), wrap(model.discriminator, batches[0][0].clone().requires_grad_())
    optimizers, losses = [torch.optim.SGD(part.parameters(), 0.002) for part in (model.discriminator, model.generator)], []

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss)

    for real, noise in batches:
        fake = generate(noise)
        descend(optimizers[0], F.softplus(-judge(real)).mean() + F.softplus(judge(fake.detach())).mean())
        descend(optimizers[1], F.softplus(-judge(fake)).mean())
    return losses


CASES = {
    "resnet": (lambda: ResNet(7, width=8), lambda n: (uneven(n, 3, 67, 52), torch.randint(7, (n,))), classifier_steps),
    "unet": (lambda: UNet3d(2, 3, 5, 3), lambda n: (uneven(n // 2, 2, 20, 12, 16), torch.randint(3, (n // 2, 20, 12, 16))), classifier_steps),
    "dcgan": (lambda: Dcgan(32, 3, 16, 20), lambda n: (uneven(n, 3, 32, 32).tanh(), torch.randn(n, 20, 1, 1)), gan_steps),
}


def outcome(model, batches, steps, wrap):
    trained = copy.deepcopy(model)
    losses = torch.stack(steps(trained, batches, wrap)).detach()
    moved = [after.detach() - before.detach() for before, after in zip(model.parameters(), trained.parameters())]
    return [torch.cat([tensor.double().flatten() for tensor in group]) for group in ([losses], moved, trained.buffers())]


@pytest.mark.parametrize("case", CASES)
def test_twenty_steps_follow_the_bare_model_and_accumulation_does_not(case):
    build, draw, steps = CASES[case]
    # Every fifth batch is a short one.
    model, batches = build(), [draw(4 if step % 5 == 4 else 8) for step in range(STEPS)]
    expected = outcome(model, batches, steps, lambda model, _: model)

    def errors(batches, wrap):
        return torch.stack([(found - want).norm() / want.norm() for found, want in zip(outcome(model, batches, steps, wrap), expected)])

    def jolted():
        return [[part * (1 + 2e-6 * torch.randn_like(part)) if part.is_floating_point() else part for part in batch] for batch in batches]

    allowed = 3 * torch.stack([errors(jolted(), lambda model, _: model) for _ in range(4)]).amax(0)
    for wrap in (leanburn.wrap, in_least_budget):
        found = errors(batches, wrap)
        assert (found <= allowed).all(), (found, allowed)
    assert (errors(batches, accumulating) > allowed).all()


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_and_validates_a_wrapped_model(tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    images, model = uneven(22, 3, 40, 40), ResNet(3, width=4, blocks=(1, 1))
    loader, found = torch.utils.data.DataLoader(list(zip(images, torch.randint(3, (22,)))), 8), []
    for net in (copy.deepcopy(model), leanburn.wrap(copy.deepcopy(model), images[:8], budget="32 MiB")):
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, logger=False, enable_progress_bar=False)
        trainer.fit(Classifier(net), loader, loader)
        found.append((trainer.callback_metrics["loss"], torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]))
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)
    assert not torch.allclose(found[1][1]["net.fc.weight"], model.fc.weight, atol=1e-3)
