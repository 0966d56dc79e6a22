"""Trains a small recogniser with CTC, on spectrograms of unequal lengths."""

import argparse

import torch
from torch import nn
from torch.nn.utils import rnn

parser = argparse.ArgumentParser()
parser.add_argument("encoder")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))
        self.front = nn.Sequential(
            nn.Conv1d(17, 32, 3, padding=1), nn.BatchNorm1d(32), nn.Hardtanh(0, 20)
        )
        self.encoder = {
            "lstm": lambda: nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True, dropout=0.1),
            "gru": lambda: nn.GRU(32, 32, batch_first=True),
            "transformer": lambda: nn.TransformerEncoder(
                nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2
            ),
            "convolution": lambda: nn.Sequential(
                nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 64, 1)),
                nn.GLU(1),
                nn.Conv1d(32, 32, 5, padding=4, dilation=2, groups=32),
                nn.InstanceNorm1d(32, affine=True),
                nn.SiLU(),
            ),
        }[args.encoder]()
        self.head = nn.Linear(32, 10)

    def forward(self, waves, lengths):
        power = torch.stft(waves, 32, 16, window=self.window, return_complex=True).abs().square()
        frames = self.front((power + 1e-6).log()).transpose(1, 2)
        if args.encoder == "transformer":
            padding = torch.arange(frames.shape[1]) >= lengths[:, None]
            frames = self.encoder(frames, src_key_padding_mask=padding.to(device))
        elif args.encoder == "convolution":
            frames = self.encoder(frames.transpose(1, 2)).transpose(1, 2)
        else:
            packed = rnn.pack_padded_sequence(
                frames, lengths, batch_first=True, enforce_sorted=False
            )
            frames, _ = rnn.pad_packed_sequence(self.encoder(packed)[0], batch_first=True)
        return self.head(frames).float().log_softmax(2).transpose(0, 1)


model, criterion = Recogniser().to(device), nn.CTCLoss(zero_infinity=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for _ in range(12):
    waves, lengths = torch.randn(4, 256).to(device), torch.randint(11, 18, (4,))
    letters, counts = torch.randint(1, 10, (4, 5)).to(device), torch.randint(2, 6, (4,))
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = criterion(model(waves, lengths), letters, lengths, counts)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    print(f"loss {loss.item():.4f}")
