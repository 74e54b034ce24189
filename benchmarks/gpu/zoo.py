"""Small forms of the models that people bring to a card. Each takes images and gives its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def tokens_of(images: Tensor, length: int, vocabulary: int) -> Tensor:
    return (images.flatten(1)[:, :length].abs() * 1e4).long() % vocabulary


class Classifier(nn.Sequential):
    def forward(self, images: Tensor) -> Tensor:
        return functional.cross_entropy(super().forward(images), tokens_of(images, 1, 10)[:, 0])


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, 1, groups, False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = convolution(inputs, width, 1), nn.ReLU(True), convolution(width, width, 3, stride), nn.ReLU(True)
        self.body = nn.Sequential(*narrow, convolution(width, 4 * width, 1))
        self.skip = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu_()


def resnet(depths: tuple[int, ...] = (3, 4, 6, 3), width: int = 64) -> nn.Module:
    """ResNet-50 by default."""
    layers: list[nn.Module] = [convolution(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    inputs = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return Classifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def pooled(pool: nn.Module, groups: int = 1) -> nn.Module:
    layers = convolution(3, 16), nn.Hardswish(), nn.MaxPool2d(2), convolution(16, 16, groups=groups), pool
    return Classifier(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(16 * 49, 10))


class Block(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.mixing, self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp, self.causal = nn.Sequential(nn.LayerNorm(width), *wide, nn.Dropout(0.1)), causal

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        query, key, value = self.mixing(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, bias, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Gpt(nn.Module):
    """GPT-2 by default. With `adapters`, only those train, and the activations are computed twice."""

    def __init__(
        self, depth: int = 12, width: int = 768, words: int = 50304, length: int = 1024, adapters: bool = False
    ) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.blocks, self.norm = nn.ModuleList(Block(width, True) for _ in range(depth)), nn.LayerNorm(width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.requires_grad_(not adapters)
        self.adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, 4), nn.Linear(4, width)) if adapters else None

    def forward(self, images: Tensor) -> Tensor:
        tokens = tokens_of(images, len(self.places) + 1, self.words.num_embeddings)
        x = self.words(tokens[:, :-1]) + self.places
        for block in self.blocks:
            x = checkpoint(block, x + self.adapter(x), use_reentrant=False) if self.adapter else block(x)
        return functional.cross_entropy((self.norm(x) @ self.words.weight.T).flatten(0, 1), tokens[:, 1:].flatten())


class Vit(nn.Module):
    """With DINOv2's resized position embeddings, and Swin's shift and table of biases."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.block = nn.Conv2d(3, 64, 4, 4), Block(64, False)
        self.places, self.biases = nn.Parameter(torch.randn(1, 64, 37, 37)), nn.Parameter(torch.zeros(15))

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images)
        x = x + functional.interpolate(self.places, x.shape[2:], mode="bicubic")
        x = x + functional.interpolate(self.places, x.shape[2:], mode="bicubic", antialias=True)
        x = x.roll((2, 2), (2, 3)).flatten(2).mT
        places = torch.arange(x.shape[1], device=x.device)
        return self.block(x, self.biases[(places[:, None] - places) % 15]).square().mean()  # type: ignore[no-any-return]


class Dense(nn.Module):
    """A map of features for each pixel, and the heads that are put on one."""

    def __init__(self, head: str) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.ReflectionPad2d(3), nn.Conv2d(3, 16, 7, 2), nn.InstanceNorm2d(16))
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return getattr(self, self.head)(self.body(images), images)  # type: ignore[no-any-return]

    def segments(self, x: Tensor, images: Tensor) -> Tensor:
        logits = functional.interpolate(x, images.shape[2:], mode="bilinear")
        return functional.cross_entropy(logits, (images[:, 0].abs() * 99).long() % 17 - 1, ignore_index=-1)

    def volumes(self, x: Tensor, images: Tensor) -> Tensor:
        x = functional.pad(x.float().unflatten(1, (2, 8)), (1,) * 6, "reflect")
        x = functional.interpolate(x, scale_factor=1.5, mode="trilinear")
        return (functional.adaptive_avg_pool3d(x, 4) * functional.adaptive_max_pool3d(x, 4)).mean()

    def warps(self, x: Tensor, images: Tensor) -> Tensor:
        warped = (functional.grid_sample(x, x[:, :2].movedim(1, 3), align_corners=each) for each in (False, True))
        return torch.mul(*warped).mean()

    def boxes(self, x: Tensor, images: Tensor) -> Tensor:
        anchors = x.flatten(2).mT.flatten(0, 1)
        chosen = anchors[:, 0].topk(200).indices[torch.randint(200, (500,), device=x.device)]
        return functional.smooth_l1_loss(anchors[chosen], anchors[chosen.flip(0)].detach())

    def speech(self, x: Tensor, images: Tensor) -> Tensor:
        frames = functional.interpolate(functional.pad(x.flatten(2), (4, 4), "reflect"), 300, mode="linear")
        scores, targets = frames.float().permute(2, 0, 1).log_softmax(2), tokens_of(images, 20, 15) + 1
        return functional.ctc_loss(scores, targets, torch.full((len(x),), 300), torch.full((len(x),), 20))

    def experts(self, x: Tensor, images: Tensor) -> Tensor:
        gates, chosen = x.float().flatten(2).mT.flatten(0, 1).softmax(1).max(1)
        load = torch.histc(chosen.float(), 16, 0, 15) * torch.bincount(chosen, gates.detach(), 16)
        return (gates.new_zeros(16).index_add(0, chosen, gates) / (load + 1)).sum() + gates.cumsum(0).mean() / 1e3

    def neighbours(self, x: Tensor, images: Tensor) -> Tensor:
        nodes = x.flatten(2).mT.flatten(0, 1)
        sources, targets = tokens_of(images, 2000, len(nodes))[:2]
        index, zeros = targets[:, None].expand(-1, 16), torch.zeros_like(nodes)
        weights = (nodes[sources] - zeros.scatter_reduce(0, index, nodes[sources], "amax")[targets]).exp()
        return zeros.scatter_add(0, index, weights.to(nodes.dtype) * nodes[sources]).square().mean()


def models() -> dict[str, nn.Module]:
    return {
        "ResNet": resnet((1, 1), 16).to(memory_format=torch.channels_last),  # type: ignore[call-overload]
        "VGG's pooling": pooled(nn.AdaptiveAvgPool2d(7)),
        "MobileNet with maximum pooling": pooled(nn.AdaptiveMaxPool2d(7), groups=16),
        "ViT": Vit(),
        "GPT": Gpt(2, 128, 1000, 256),
        "GPT with LoRA": Gpt(2, 128, 1000, 256, adapters=True),
        "segmentation": Dense("segments"),
        "volumes": Dense("volumes"),
        "optical flow": Dense("warps"),
        "detection": Dense("boxes"),
        "speech": Dense("speech"),
        "mixture of experts": Dense("experts"),
        "graph attention": Dense("neighbours"),
    }
