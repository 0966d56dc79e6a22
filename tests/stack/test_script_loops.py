"""Loops as people write them: honest ones pass unchanged, and faults and blind spots show."""

import copy
import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from kit.devices import float32
from kit.results import Status
from tests.stack.script_support import (
    Faulty,
    Wrong,
    batch,
    check,
    network,
    plain_loss,
    train,
    watch,
    wrong,
)

TEMPERATURE = 1.0
OPTIONS = SimpleNamespace(scale=1.0)


def with_penalty(model, inputs, labels):
    penalty = sum(weight.square().sum() for weight in model.parameters())
    return 0.01 * penalty + plain_loss(model, inputs, labels)


def with_gradient_penalty(model, inputs, labels):
    logits = model(inputs.requires_grad_())
    (slope,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
    return F.cross_entropy(logits, labels) + (slope.norm(dim=1) - 1).square().mean()


def with_hooked_features(model, inputs, labels):
    features = []
    with model[1].register_forward_hook(lambda _m, _i, output: features.append(output)):
        return plain_loss(model, inputs, labels) + features[0].abs().mean()


def by_parts(model, inputs, labels):
    hidden = model[3](F.relu(model[1](model[0](inputs))))
    return nn.CrossEntropyLoss()(F.linear(hidden, model[4].weight, model[4].bias), labels)


def checkpointed(reentrant):
    def loss(model, inputs, labels):
        logits = checkpoint(model, inputs.requires_grad_(), use_reentrant=reentrant)
        return F.cross_entropy(logits, labels)

    return loss


def filled_in_place(model, inputs, labels):
    losses = torch.zeros(2, 1)
    losses[0] = plain_loss(model, inputs, labels)
    losses[1] += plain_loss(model, -inputs, labels)
    total = losses.sum()
    total /= 2
    return total


def filled_through_a_view(model, inputs, labels):
    losses = torch.ones(2, 1)
    losses[1].add_(plain_loss(model, inputs, labels))
    return losses.sum()


def in_bf16(model, inputs, labels):
    with torch.autocast("cpu", torch.bfloat16):
        return plain_loss(model, inputs, labels)


def with_sampling(model, inputs, labels):
    logits = model(inputs)
    right = (logits.argmax(-1) == labels).float().mean()
    return (logits + torch.randn_like(logits)).max(-1).values.mean() * (1 + right.item())


class KeepsALoss(nn.Module):
    """With state beside its weights: a counter, a global, a closure and a plain list of layers."""

    def __init__(self):
        super().__init__()
        self.inner, self.head, self.calls = network(), nn.Linear(3, 3), 0
        self.finish = lambda hidden: self.head(hidden)

    def forward(self, inputs):
        self.calls += 1
        hidden = self.inner(inputs) / (TEMPERATURE + self.calls) * OPTIONS.scale
        self.extra = hidden.square().mean()
        return torch.distributions.Categorical(logits=self.finish(hidden))


def kept_loss(model, inputs, labels):
    return -model(inputs).log_prob(labels).mean() + model.extra


def anneal(_model):
    global TEMPERATURE
    TEMPERATURE = OPTIONS.scale = TEMPERATURE % 3 + 1


def clip_by_hand(model):
    norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
    for weight in model.parameters():
        weight.grad.data.mul_(0.1 / norm)


def add_noise(model):
    for weight in model.parameters():
        weight.grad = weight.grad + 0.01 * torch.randn_like(weight)


def clamp_weights(model):
    for weight in model.parameters():
        weight.data.clamp_(-0.2, 0.2)


def evaluate(model):
    model.eval()
    with torch.inference_mode():
        for _ in range(3):
            plain_loss(model, *batch()).item()
    copy.deepcopy(model).train()
    model.train()


def masked():
    model = network()
    model[0].weight.register_hook(lambda gradient: gradient.tril())
    return model


def normed():
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 16, bias=False))
    return nn.Sequential(first, nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 3))


class Signed(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(group["lr"] * weight.grad.sign())


def gan(generator=normed, turns=1):
    def loop():
        maker, critic = generator(), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        making, judging = (torch.optim.Adam(m.parameters(), 1e-2) for m in (maker, critic))
        for _ in range(5):
            for _ in range(turns):
                judging.zero_grad()
                fake = maker(torch.randn(8, 6))
                F.softplus(critic(fake.detach())).mean().backward()
                F.softplus(-critic(torch.randn(8, 3))).mean().backward()
                judging.step()
                clamp_weights(critic)
            making.zero_grad()
            critic.requires_grad_(False)
            F.softplus(-critic(fake)).mean().backward()
            critic.requires_grad_(True)
            making.step()
        return nn.ModuleList([maker, critic])

    return loop


def two_optimizers_on_one_model():
    model = network()
    optimizers = [
        torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.9),
        torch.optim.Adam(model[1:].parameters(), 1e-2),
    ]
    for _ in range(5):
        plain_loss(model, *batch()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return model


def distilled(teacher=network):
    def loop():
        student, frozen = network(), teacher().eval().requires_grad_(False)
        optimizer, total = torch.optim.SGD(student.parameters(), 0.1), 0
        for _ in range(5):
            inputs, _ = batch()
            with torch.no_grad():
                target = frozen(inputs)
            loss = F.mse_loss(student(inputs), target)
            total += loss  # keeps each step's graph, as beginners do
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for slow, fast in zip(frozen.parameters(), student.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.1)
        return student

    return loop


def with_loss_scaler(fused=False):
    def loop():
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**19)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
        for _ in range(12):
            with torch.autocast("cpu", torch.float16):
                loss = plain_loss(model, *batch())
            scaler.scale(loss).backward()
            if not fused:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model

    return loop


def with_closure(optimizer=lambda weights: torch.optim.SGD(weights, 0.1)):
    def loop():
        model = network()
        stepper = optimizer(model.parameters())

        def closure():
            stepper.zero_grad()
            loss = plain_loss(model, *batch())
            loss.backward()
            return loss

        for _ in range(5):
            stepper.step(closure)
        return model

    return loop


def with_no_module():
    weight = torch.randn(6, 3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for _ in range(5):
        inputs, labels = batch()
        F.cross_entropy(inputs @ weight, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.ParameterList([weight])


def cached(model, inputs, labels):
    """Finds the gradient of the outputs first, and then repeats the call with the same masks."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        logits = model(inputs.repeat(20, 1))
    F.cross_entropy(logits.requires_grad_(), labels.repeat(20)).backward()
    return (model(inputs.repeat(20, 1)) * logits.grad).sum()


def carried_state():
    model, hidden = nn.GRU(6, 3), torch.zeros(1, 1, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        outputs, hidden = model(batch()[0][:, None], hidden.detach_())
        optimizer.zero_grad()
        outputs.square().mean().backward()
        optimizer.step()
    return model


def wound_on(weights):
    optimizer = torch.optim.SGD(weights, 0.1)
    for _ in range(200):
        optimizer.step()
    return optimizer


HONEST = {
    "plain": train(),
    "a penalty on the weights": train(loss=with_penalty),
    "a gradient penalty": train(loss=with_gradient_penalty),
    "features from a hook": train(loss=with_hooked_features),
    "a model called by its parts": train(loss=by_parts),
    "checkpointing": train(loss=checkpointed(False)),
    "reentrant checkpointing": train(loss=checkpointed(True)),
    "a tensor filled in place": train(loss=filled_in_place),
    "a tensor filled through a view": train(loss=filled_through_a_view),
    "a gradient cache": train(loss=cached),
    "state that is carried and detached": carried_state,
    "a schedule that is wound on first": train(optimizer=wound_on),
    "bf16": train(loss=in_bf16),
    "draws and ties in the loss": train(loss=with_sampling),
    "state beside the weights": train(KeepsALoss, kept_loss, after_step=anneal),
    "clipping": train(before_step=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1)),
    "clipping by value": train(
        before_step=lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01)
    ),
    "clipping by hand": train(before_step=clip_by_hand),
    "noise on the gradients": train(before_step=add_noise),
    "clamped weights": train(after_step=clamp_weights),
    "evaluation between steps": train(normed, after_step=evaluate),
    "a hook on a weight": train(masked),
    "a lazy module": train(lambda: nn.Sequential(nn.LazyLinear(3))),
    "a rate that rounding drowns": train(optimizer=lambda w: torch.optim.AdamW(w, lr=1e-9)),
    "a subclass of Optimizer": train(optimizer=lambda weights: Signed(weights, 0.01)),
    "a GAN": gan(),
    "a GAN whose critic takes three turns": gan(turns=3),
    "two optimizers on one model": two_optimizers_on_one_model,
    "a teacher that follows": distilled(),
    "a loss scaler": with_loss_scaler(),
    "a loss scaler with a fused optimizer": with_loss_scaler(fused=True),
    "a closure that runs once": with_closure(),
    "no module": with_no_module,
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_loop_passes_and_reaches_the_same_weights(cpu, name, monkeypatch):
    def run():
        monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
        monkeypatch.setattr(OPTIONS, "scale", 1.0)
        torch.manual_seed(1)
        states.append(HONEST[name]().state_dict())

    states = []
    run()
    outcome = watch(run, cpu, to_end=True)
    assert not wrong(outcome), [c.detail for c in outcome.checks if c.name in wrong(outcome)]
    assert {check(outcome, n).status for n in ("outputs", "gradients", "updates")} == {
        Status.PASSED
    }
    assert outcome.warnings == []
    torch.testing.assert_close(*states, rtol=0, atol=0)


class AtATie(nn.Module):
    """Its first row lies on one side of the kink in float32, and on the other in float64."""

    def __init__(self, bend, kink):
        super().__init__()
        self.layer, self.bend, self.kink = nn.Linear(6, 3), bend, kink

    def forward(self, inputs):
        hidden = self.layer(inputs)
        side = 1e-6 if hidden.dtype is torch.float32 else -1e-6
        first = hidden[:1] - hidden[:1].detach() + self.kink + side
        return self.bend(torch.cat([first, hidden[1:]]))


@pytest.mark.parametrize(
    ("bend", "kink"),
    [
        (nn.LeakyReLU(0.2, inplace=True), 0),
        (nn.PReLU(), 0),
        (nn.ReLU6(), 6),
        (nn.Hardswish(), -3),
        (torch.abs, 0),
        (lambda hidden: F.l1_loss(hidden, torch.ones(8, 3), reduction="none"), 1),
    ],
)
def test_a_tie_at_any_kink_follows_the_device(cpu, bend, kink):
    assert not wrong(watch(train(lambda: AtATie(bend, kink)), cpu, checked_steps=1))


def faulty():
    model = network()
    model.insert(1, Faulty())
    return model


class WrongForward(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs) * (1.01 if inputs.dtype is torch.float32 else 1)


class WrongStep(torch.optim.SGD):
    def step(self):
        weight = self.param_groups[0]["params"][0]
        if weight.dtype is torch.float32 and weight.grad is not None:
            weight.grad *= 1.01
        super().step()


def wrong_loss(model, inputs, labels):
    return F.cross_entropy(Wrong.apply(model(inputs)), labels)


def same_masks(model, inputs, labels):
    torch.manual_seed(0)
    return plain_loss(model, inputs.repeat(20, 1), labels.repeat(20))


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.randn(6))

    def forward(self, inputs):
        return inputs * self.window * (1.01 if inputs.dtype is torch.float32 else 1)


def with_a_rare_optimizer():
    critic, actor = network(), faulty()
    optimizers = {model: torch.optim.SGD(model.parameters(), 0.1) for model in (critic, actor)}
    for step in range(1, 13):
        for model in [critic] if step % 6 else [critic, actor]:
            model.zero_grad()
            plain_loss(model, *batch()).backward()
            optimizers[model].step()


FAULTS = {
    "in a module with buffers alone": (
        train(loss=lambda model, x, y: plain_loss(model, Spectrum()(x), y)),
        "outputs",
    ),
    "under an optimizer that steps rarely": (with_a_rare_optimizer, "gradients"),
    "in weights that no optimizer holds": (
        train(faulty, optimizer=lambda weights: torch.optim.SGD(list(weights)[2:], 0.1)),
        "gradients",
    ),
    "in a module": (train(faulty), "gradients"),
    "in the loss, outside any module": (train(loss=wrong_loss), "gradients"),
    "in the second model to step": (gan(faulty), "gradients"),
    "in a frozen model": (distilled(lambda: WrongForward(*network())), "outputs"),
    "in the optimizer": (train(optimizer=lambda w: WrongStep(w, 0.1)), "updates"),
    "in a tiny update": (train(optimizer=lambda w: WrongStep(w, 1e-9)), "updates"),
    "masks that repeat": (train(loss=same_masks), "dropout"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_check(cpu, name):
    loop, failing = FAULTS[name]
    assert wrong(watch(loop, cpu)) == {failing: "failed"}


def test_the_first_wrong_module_is_named(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_FILES", str(tmp_path))
    outcome = watch(train(faulty), cpu, purpose="locate without dropout", checked_steps=[2])
    assert "The first wrong module is 1 (Faulty), backward, at step 2" in outcome.explanation.text
    assert (tmp_path / "reproducer/reproduce.py").exists()


def test_weights_that_overflow_after_the_checked_steps_are_not_finite(cpu):
    steps = iter([0, 0, 0, 0, torch.nan])
    loop = train(after_step=lambda model: model[0].bias.data.add_(next(steps)))
    assert wrong(watch(loop, cpu, to_end=True)) == {"finite": "failed"}


def with_an_iterator():
    model = network()
    model.scales = (1 + number / 10 for number in range(99))
    model.register_forward_hook(lambda module, _, output: output * next(module.scales))
    return model


@torch.library.custom_op("kit_tests::only_here", mutates_args=())
def only_here(inputs: torch.Tensor) -> torch.Tensor:
    if threading.current_thread() is not threading.main_thread():  # where the references run
        raise NotImplementedError("kit_tests::only_here has no kernel for the CPU")
    return inputs.clone()


only_here.register_autograd(lambda _context, gradient: gradient)


def in_another_thread(model, inputs, labels):
    losses = []
    thread = threading.Thread(target=lambda: losses.append(plain_loss(model, inputs, labels)))
    thread.start()
    thread.join()
    return losses[0] + plain_loss(model, inputs, labels)


def set_from_data(model):
    gradient, model[0].weight.grad = model[0].weight.grad.numpy(), None
    model[0].weight.grad = torch.from_numpy(gradient)


def vendors_loss(model, inputs, labels):
    return F.cross_entropy(only_here(model(inputs)), labels)


class Counting(nn.Sequential):
    calls = itertools.count(1)

    def __init__(self):
        super().__init__(*network())

    def forward(self, inputs):
        return super().forward(inputs) * (next(Counting.calls) / 10)


def cached_in_a_hook(model, inputs, labels):
    loss = torch.ones((), requires_grad=True) * 1
    loss.register_hook(torch.enable_grad()(lambda _: plain_loss(model, inputs, labels).backward()))
    return loss


def compiled_in_place():
    model = network()
    model[0].forward = torch._dynamo.optimize("eager")(model[0].forward)
    return model


BLIND_SPOTS = {
    "cannot be copied": (train(with_an_iterator), "gradients"),
    "no kernel for the CPU": (train(loss=vendors_loss), "gradients"),
    "cannot follow": (train(loss=in_another_thread), "gradients"),
    "other numbers in the replay": (train(Counting), "gradients"),
    "hook calls a model": (train(loss=cached_in_a_hook), "gradients"),
    "compiled in place": (train(compiled_in_place), "gradients"),
    "from plain data": (train(before_step=set_from_data), "gradients"),
}


@pytest.mark.parametrize("cause", BLIND_SPOTS)
def test_what_cannot_be_replayed_is_an_error_with_its_cause(cpu, cause):
    loop, name = BLIND_SPOTS[cause]
    outcome = watch(loop, cpu)
    assert wrong(outcome)[name] == "error" and "failed" not in wrong(outcome).values()
    assert cause in check(outcome, name).detail


def test_a_dropout_that_is_switched_off_is_named(cpu):
    def loss(model, inputs, _labels):
        rows = model(inputs)[None, None]
        return F.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.5).square().mean()

    outcome = watch(train(lambda: nn.Linear(6, 4), loss), cpu)
    assert not wrong(outcome)
    assert check(outcome, "dropout").status is Status.SKIPPED
    assert "differ from an unwatched run's" in outcome.scope.caveats[0]


def test_the_scripts_float32_setting_is_left_alone(cpu):
    with float32.kept():
        torch.set_float32_matmul_precision("medium")
        assert not wrong(watch(train(), cpu)) and torch.get_float32_matmul_precision() == "medium"


def test_an_optimizer_that_is_made_at_each_step_is_a_warning(cpu):
    def loop():
        model = network()
        for _ in range(5):
            optimizer = torch.optim.Adam(model.parameters())
            optimizer.zero_grad()
            plain_loss(model, *batch()).backward()
            optimizer.step()

    outcome = watch(loop, cpu)
    assert not wrong(outcome) and "no state" in outcome.warnings[0]


def test_the_steps_are_the_first_with_a_rate_or_those_that_were_chosen(cpu):
    def loop():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step > 1)
        for step in range(1, 100):
            taken.append(step)
            plain_loss(model, *batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    taken = []
    outcome = watch(loop, cpu, timed_steps=4)
    assert outcome.observed["checked steps"] == "3, 4, 5"
    assert (len(outcome.timing.step_seconds), taken[-1]) == (4, 9 + 36)  # for an epoch's end
    outcome = watch(loop, cpu, checked_steps=[20, 7])
    assert (outcome.observed["checked steps"], taken[-1], wrong(outcome)) == ("7, 20", 21, {})


def test_the_description_lists_idle_weights_and_late_clipping(cpu):
    def loop():
        model = nn.ModuleDict({"used": network(), "spare": nn.Linear(2, 2, bias=False)})
        model.used[1].requires_grad_(False)
        optimizer = torch.optim.SGD([*model.used[0].parameters(), model.spare.weight], 0.1)
        for _ in range(5):
            plain_loss(model.used, *batch()).backward()
            optimizer.step()
            nn.utils.clip_grad_norm_(model.parameters(), 1)

    outcome = watch(loop, cpu)
    assert wrong(outcome) == {"loop": "failed", "trained": "failed"}
    assert outcome.observed["in the optimizer, with no gradient"] == "spare.weight"
    assert outcome.observed["with a gradient, in no optimizer"] == "used.4.bias, used.4.weight"
    assert outcome.observed["trained weights"] == "2 tensors, 112 values"
    assert outcome.observed["frozen weights"] == "2 tensors, 32 values"
    assert outcome.observed["clipping"].startswith("none")
    assert "spare.weight" in " ".join(outcome.warnings)
    assert "used.4" in check(outcome, "trained").detail
    assert {found.where for found in check(outcome, "loop").findings} == {"zero_grad", "clipping"}
