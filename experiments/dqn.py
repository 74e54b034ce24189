"""Deep Q-learning on CartPole. The environment and the replay buffer are saved as they are."""

import copy
import random
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from runner import Run, RunnerError


class Transition(NamedTuple):
    state: np.ndarray
    action: int
    reward: float
    next_state: np.ndarray
    terminal: bool


def make_environment(name: str) -> Any:
    try:
        import gymnasium
    except ModuleNotFoundError:
        raise RunnerError("dqn needs gymnasium. Install it with: pip install gymnasium") from None
    return gymnasium.make(name)


@torch.no_grad()
def best_action(model: nn.Module, state: np.ndarray, device: torch.device) -> int:
    return int(model(torch.as_tensor(state, device=device)).argmax())


def td_loss(model: nn.Module, target: nn.Module, batch: list[Transition], gamma: float, device: torch.device) -> Any:
    states, actions, rewards, next_states, terminal = (torch.as_tensor(np.array(x)) for x in zip(*batch, strict=True))
    with torch.no_grad():
        future = target(next_states.to(device)).amax(1) * ~terminal.to(device)
    values = model(states.to(device)).gather(1, actions.to(device)[:, None])[:, 0]
    return nn.functional.smooth_l1_loss(values, rewards.float().to(device) + gamma * future)


def mean_return(model: nn.Module, name: str, episodes: int, device: torch.device) -> float:
    env, total = make_environment(name), 0.0
    for seed in range(episodes):
        state, over = env.reset(seed=seed)[0], False
        while not over:
            state, reward, terminated, truncated, _ = env.step(best_action(model, state, device))
            total, over = total + float(reward), terminated or truncated
    return total / episodes


def main(run: Run) -> float:
    cfg, env = run.cfg, make_environment(run.cfg.environment)
    env.action_space.seed(cfg.seed)
    layers = [nn.Linear(env.observation_space.shape[0], cfg.width), nn.ReLU(), nn.Linear(cfg.width, cfg.width)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(cfg.width, env.action_space.n)).to(run.device)
    target, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), lr=cfg.lr)
    buffer: deque[Transition] = deque(maxlen=cfg.capacity)
    state = env.reset(seed=cfg.seed)[0]

    for step in run.steps(cfg.steps):
        explores = random.random() < max(0.05, 1 - step / cfg.explore_steps)
        action = int(env.action_space.sample()) if explores else best_action(model, state, run.device)
        next_state, reward, terminated, truncated, _ = env.step(action)
        buffer.append(Transition(state, action, float(reward), next_state, terminated))
        state = env.reset()[0] if terminated or truncated else next_state
        if len(buffer) >= cfg.batch_size:
            loss = td_loss(model, target, random.sample(buffer, cfg.batch_size), cfg.gamma, run.device)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.average(loss=loss)
        if step % cfg.target_every == 0:
            target.load_state_dict(model.state_dict())
        if (step + 1) % cfg.eval_every == 0 or step + 1 == cfg.steps:
            run.log(val_return=mean_return(model, cfg.environment, cfg.episodes, run.device))
    run.load_best()
    return mean_return(model, cfg.environment, cfg.episodes, run.device)
