"""Trains with Lightning's Trainer, or with Fabric."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4)
        )

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Annealed(Classifier):
    def forward(self, inputs):
        return self.net(inputs) / max(1.0, 4 - self.global_step / 4)


class Adversarial(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 16))
        self.critic = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))

    def training_step(self, batch):
        softplus = nn.functional.softplus
        for number, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            scores = self.critic(self.maker(torch.randn(16, 4, device=self.device)))
            loss = (
                softplus(scores) + softplus(-self.critic(batch[0])) if number else softplus(-scores)
            )
            optimizer.zero_grad()
            self.manual_backward(loss.mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.log("loss", loss.mean())

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-3) for net in (self.maker, self.critic)]


inputs = torch.randn(96, 16)
loader = DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), 16, shuffle=True)
settings = {
    "accelerator": device,
    "devices": 1,
    "precision": "bf16-mixed" if args.bf16 else "32-true",
}
if args.kind == "fabric":
    fabric, model = lightning.Fabric(**settings), Classifier().net
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 1e-2))
    for rows, labels in list(fabric.setup_dataloaders(loader)) * 3:
        loss = nn.functional.cross_entropy(model(rows), labels)
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")
else:
    if args.kind == "accumulated":
        settings |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    model = {"adversarial": Adversarial, "annealed": Annealed}.get(args.kind, Classifier)()
    trainer = lightning.Trainer(
        max_epochs=6,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **settings,
    )
    trainer.fit(model, loader, loader if args.kind == "validated" else None)
    print(f"loss {trainer.callback_metrics['loss']:.4f}")
