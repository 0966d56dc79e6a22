"""Learns to steer points to the origin, by one of the usual algorithms."""

import argparse
import copy

import torch
from torch import distributions, nn
from torch.nn.functional import mse_loss, smooth_l1_loss

parser = argparse.ArgumentParser()
parser.add_argument("algorithm")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
MOVES = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]]).to(device)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs)).to(device)


def reset():
    return torch.randn(16, 2).to(device)


def act(state, move):
    following = state + 0.2 * move
    return following, -following.norm(dim=1)


def call(net, *inputs):
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        return net(torch.cat(inputs, -1)).float()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")


@torch.no_grad()
def follow(target, source):
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, 0.05)


def reinforce():
    policy = network(2, 4)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    for _ in range(14):
        state, chances, rewards = reset(), [], []
        for _ in range(4):
            choice = distributions.Categorical(logits=call(policy, state))
            action = choice.sample()
            state, reward = act(state, MOVES[action])
            chances.append(choice.log_prob(action))
            rewards.append(reward)
        returns = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        descend(
            optimizer, -(torch.stack(chances) * (returns - returns.mean()) / returns.std()).mean()
        )


def dqn():
    values = network(2, 4)
    target, optimizer = copy.deepcopy(values), torch.optim.RMSprop(values.parameters(), 1e-3)
    for _ in range(14):
        state, action = reset(), torch.randint(4, (16,)).to(device)
        following, reward = act(state, MOVES[action])
        with torch.no_grad():
            best = call(values, following).argmax(1, keepdim=True)
            wanted = reward + 0.9 * call(target, following).gather(1, best)[:, 0]
        descend(
            optimizer, smooth_l1_loss(call(values, state).gather(1, action[:, None])[:, 0], wanted)
        )
        follow(target, values)


def ppo():
    actor, critic = network(2, 2), network(2, 1)
    nn.init.orthogonal_(actor[2].weight, 0.01)
    spread = nn.Parameter(torch.zeros(2, device=device))
    optimizer = torch.optim.Adam(
        [*actor.parameters(), *critic.parameters(), spread], 3e-3, eps=1e-5
    )
    for _ in range(5):
        with torch.no_grad():
            state = reset()
            old = distributions.Normal(call(actor, state), spread.exp())
            reward = act(state, action := old.sample())[1]
            advantage = reward - call(critic, state)[:, 0]
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        for _ in range(3):
            new = distributions.Normal(call(actor, state), spread.exp())
            ratio = (new.log_prob(action) - old.log_prob(action)).sum(1).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            descend(
                optimizer,
                0.5 * mse_loss(call(critic, state)[:, 0], reward)
                - gain
                - 0.01 * new.entropy().mean(),
            )


def sac():
    actor, critic = network(2, 4), network(4, 2)
    target, heat = copy.deepcopy(critic), torch.zeros(1, device=device, requires_grad=True)
    optimizers = [
        torch.optim.Adam(p, 3e-4) for p in (critic.parameters(), actor.parameters(), [heat])
    ]

    def sample(state):
        mean, spread = call(actor, state).chunk(2, 1)
        normal = distributions.Normal(mean, spread.clamp(-5, 2).exp())
        action = (raw := normal.rsample()).tanh()
        return action, (normal.log_prob(raw) - (1 - action**2 + 1e-6).log()).sum(1)

    for _ in range(14):
        state, action = reset(), reset().tanh()
        following, reward = act(state, action)
        with torch.no_grad():
            after, chance = sample(following)
            wanted = reward + 0.9 * (call(target, following, after).amin(1) - heat.exp() * chance)
        descend(optimizers[0], (call(critic, state, action) - wanted[:, None]).square().mean())
        action, chance = sample(state)
        descend(
            optimizers[1],
            (heat.exp().detach() * chance - call(critic, state, action).amin(1)).mean(),
        )
        descend(optimizers[2], -(heat * (chance.detach() - 2)).mean())
        follow(target, critic)


def td3():
    actor, critic = network(2, 2), network(4, 2)
    target = copy.deepcopy(critic)
    optimizers = [torch.optim.Adam(net.parameters(), 1e-3) for net in (critic, actor)]
    for step in range(30):
        state, action = reset(), reset().tanh()
        following, reward = act(state, action)
        with torch.no_grad():
            after = call(actor, following).tanh() + (0.2 * torch.randn_like(action)).clamp(
                -0.5, 0.5
            )
            wanted = reward + 0.9 * call(target, following, after).amin(1)
        descend(optimizers[0], (call(critic, state, action) - wanted[:, None]).square().mean())
        if step % 2:
            descend(optimizers[1], -call(critic, state, call(actor, state).tanh())[:, 0].mean())
            follow(target, critic)


globals()[args.algorithm]()
