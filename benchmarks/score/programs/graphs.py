"""Classifies nodes or graphs, or predicts links, with PyTorch Geometric."""

import argparse

import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_torch_csr_tensor

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def graph():
    return Data(torch.randn(12, 8), torch.randint(12, (2, 40)), y=torch.randint(3, (12,)))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = gnn.GIN(8, 16, 2, norm="batch_norm", jk="cat"), nn.Linear(32, 3)

    def forward(self, data):
        nodes = self.body(data.x, data.edge_index)
        return self.head(
            torch.cat(
                [gnn.global_add_pool(nodes, data.batch), gnn.global_max_pool(nodes, data.batch)], 1
            )
        )


class Propagated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.spread = nn.Linear(8, 3), gnn.APPNP(2, 0.1)

    def forward(self, nodes, adjacency):
        nodes = self.first(nodes).float()
        with torch.autocast(device, enabled=False):  # sparse products take float32 only
            return self.spread(nodes, adjacency)


model = {
    "gcn": lambda: gnn.GCN(8, 16, 2, 3, dropout=0.5, cached=True),
    "sparse": Propagated,
    "gat": lambda: gnn.GAT(8, 16, 2, 3, heads=2, dropout=0.3),
    "sage": lambda: gnn.GraphSAGE(-1, 16, 2, 3, aggr="max"),
    "edge": lambda: gnn.EdgeCNN(8, 16, 2, 3, norm="graph_norm"),
    "gin": Pooled,
    "links": lambda: gnn.GAE(gnn.GCN(8, 16, 2)),
}[args.model]().to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
data = Batch.from_data_list([graph() for _ in range(4)]).to(device)
edges = to_torch_csr_tensor(data.edge_index, size=48) if args.model == "sparse" else data.edge_index
known = (torch.rand(48) < 0.6).to(device)

for _ in range(14):
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        if args.model == "gin":
            loss = nn.functional.cross_entropy(model(data), data.y[:4])
        elif args.model == "links":
            loss = model.recon_loss(model.encode(data.x, edges).float(), edges)
        else:
            loss = nn.functional.cross_entropy(model(data.x, edges)[known], data.y[known])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
