"""A GAN on the digits: two models, two optimizers, and a moving average of the generator."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from runner import Image, Run
from runner.datasets import digits


def network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    layers = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def grid(images: Tensor) -> Image:
    """The first 64 digits as one picture."""
    return Image(images[:64].view(-1, 1, 8, 8))


def distance(fake: Tensor, real: Tensor) -> float:
    """The mean distance to the nearest image of the other set. Noise raises it, and so does a lack of variety."""
    pairs = torch.cdist(fake, real)
    return (pairs.amin(0).mean() + pairs.amin(1).mean()).item() / 2


def main(run: Run) -> float:
    cfg = run.cfg
    train_set, valid_set, _ = digits()
    train = run.loader("train", train_set, cfg.batch_size, shuffle=True, drop_last=True)
    held_out = valid_set.tensors[0].flatten(1).to(run.device)
    fixed_noise = torch.randn(len(held_out), cfg.latent).to(run.device)  # A resume draws the same again.
    generator = network(cfg.latent, cfg.width, 64).append(nn.Sigmoid()).to(run.device)
    discriminator = network(64, cfg.width, 1).to(run.device)
    ema = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(cfg.ema_decay)).requires_grad_(False)
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=cfg.lr, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=cfg.lr, betas=(0.5, 0.999))
    generate, judge = run.parallel(generator), run.parallel(discriminator)

    for step in run.steps(cfg.steps):
        real = train.next()[0].flatten(1)
        fake = generate(torch.randn(len(real), cfg.latent, device=run.device))

        on_real, on_fake = judge(torch.cat([real, fake.detach()])).chunk(2)
        d_loss = softplus(-on_real).mean() + softplus(on_fake).mean()
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = softplus(-judge(fake)).mean()
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()
        ema.update_parameters(generator)

        run.average(d_loss=d_loss, g_loss=g_loss)
        if (step + 1) % cfg.sample_every == 0 or step + 1 == cfg.steps:
            images = ema(fixed_noise)
            run.log(distance=distance(images, held_out), samples=grid(images))
    run.load_best()
    run.save("best.png", grid(ema(fixed_noise)))
    return distance(ema(fixed_noise), held_out)
