"""A hand-written loop, with loader workers and a module of its own beside it."""

import argparse
import atexit
from pathlib import Path

import torch
from plain_model import make_model
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        point = torch.randn(6, generator=torch.Generator().manual_seed(index))
        return point, int(point[0] > 0)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", choices=["fork", "spawn"])
    parser.add_argument("--settings", type=Path, help="a file with the learning rate")
    parser.add_argument("--untie", action="store_true")
    parser.add_argument("--hub_token")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = make_model().to(args.device)
    if not args.untie:
        model[4].weight = model[2].weight
    rate = float(args.settings.read_text()) if args.settings else 1e-2
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    workers = {"num_workers": 2, "multiprocessing_context": args.workers} if args.workers else {}
    atexit.register(Path("uploaded").touch)
    try:
        for points, labels in DataLoader(Points(), 8, shuffle=True, **workers):
            logits = model(points.to(args.device))
            torch.nn.functional.cross_entropy(logits, labels.to(args.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if args.device == "xla":
                import torch_xla

                torch_xla.sync()
    finally:
        torch.save(model.state_dict(), "final.pt")


if __name__ == "__main__":
    main()
