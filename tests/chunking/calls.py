"""Functions and losses whose split result can be the unsplit one, and others whose cannot."""

import types

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH, CLASSES = 60, 8, 4


def parts(seed=0):
    """Layers and data. Padding is in a few rows only, where a sample is unlikely to meet it."""
    torch.manual_seed(seed)
    p = types.SimpleNamespace(
        net=nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, CLASSES)),
        head=nn.Linear(WIDTH, CLASSES),
        norm=nn.BatchNorm1d(WIDTH),
        lstm=nn.LSTM(4, 4),
        attention=nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
        noisy_attention=nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3),
        log_scale=nn.Parameter(torch.tensor(0.3)),
        class_weights=torch.tensor([0.1, 1.0, 10.0, 0.0]),
        table=torch.randn(ROWS, WIDTH),
        late_mask=(torch.arange(ROWS) < ROWS - 3).float()[:, None],
        x=torch.randn(ROWS, WIDTH),
        y=torch.randint(CLASSES, (ROWS,)),
    )
    start = int(torch.randint(ROWS - 9, ()))
    p.y[start : start + 9] = -100
    p.parameters = [*p.net.parameters(), *p.head.parameters(), p.log_scale]
    return p


def penalty(p):
    return sum(weight.square().sum() for weight in p.net.parameters())


def each(p, x, y):
    return F.cross_entropy(p.net(x), y, reduction="none")


def in_place_total(p, x, y):
    loss = F.cross_entropy(p.net(x), y)
    loss *= 0.5
    loss += p.head(x).square().mean()
    return loss


def masked_through_a_view(p, x, y):
    labels = y.clone()
    labels.view(-1).masked_fill_(x[:, 0] > 0.5, -100)
    return F.cross_entropy(p.net(x), labels)


def masked_if_needed(p, x, y):
    labels = y.abs().clamp(max=CLASSES - 1)
    if (y < 0).any():
        labels = labels.masked_fill(y < 0, -100)
    return F.cross_entropy(p.net(x), labels)


def pseudo_labels(p, x, _):
    with torch.no_grad():
        confidence, labels = p.head(x).softmax(1).max(1)
    return F.cross_entropy(p.net(x), labels.masked_fill(confidence < 0.35, -100))


def with_a_metric(p, x, y):
    logits = p.net(x)
    p.accuracy = (logits.argmax(1) == y).float().mean().item()
    return F.cross_entropy(logits, y)


def with_a_baseline(p, x, y):
    cost = p.head(x).square().mean()
    with torch.no_grad():
        baseline = cost * 2
    return each(p, x, y).sum() + cost - baseline


def rare(p, x):
    """Zero for nearly every row."""
    with torch.no_grad():
        margin = 0.99 * p.net(p.x).max()
    return (p.net(x) - margin).relu()


def focal(loss):
    return (1 - (-loss).exp()) ** 2 * loss


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss):
        return loss * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def gradient_penalty(p, x, _):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(p.net(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


RIGHT_LOSSES = {
    "mean": lambda p, x, y: p.net(x).square().mean(),
    "mean near zero": lambda p, x, y: F.layer_norm(p.net(x), (CLASSES,)).mean() + p.head(x).mean(),
    "ignored labels": lambda p, x, y: F.cross_entropy(p.net(x), y),
    "loss module": lambda p, x, y: nn.CrossEntropyLoss(label_smoothing=0.1)(p.net(x), y),
    "own ignore_index": lambda p, x, y: F.cross_entropy(p.net(x), y.clamp(min=0), ignore_index=0),
    "class weights": lambda p, x, y: F.cross_entropy(p.net(x), y, p.class_weights),
    "class weights made inside": lambda p, x, y: F.cross_entropy(p.net(x), y, torch.tensor([1.0, 2, 3, 9])),
    "nll_loss": lambda p, x, y: F.nll_loss(p.net(x).log_softmax(1), y, weight=p.class_weights),
    "soft labels": lambda p, x, y: F.cross_entropy(p.net(x), x[:, :CLASSES].softmax(1), p.class_weights),
    "pixels": lambda p, x, y: F.cross_entropy(p.net(x)[..., None] * x[:, None], y[:, None].expand(len(y), WIDTH)),
    "spelled-out shape": lambda p, x, y: F.cross_entropy(p.net(x).view(len(x), -1), y.view(len(y))),
    "sum": lambda p, x, y: F.cross_entropy(p.net(x), y, reduction="sum"),
    "scaled sum": lambda p, x, y: 0.5 * p.net(x).square().sum() / 1000,
    "sum over rows": lambda p, x, y: p.net(x).square().sum() / len(x),
    "mean times rows": lambda p, x, y: p.net(x).square().mean() * len(x),
    "sum of column means": lambda p, x, y: p.net(x).square().mean(0).sum(),
    "batchmean": lambda p, x, y: F.kl_div(p.net(x).log_softmax(1), p.head(x).softmax(1), reduction="batchmean"),
    "squared norm": lambda p, x, y: p.net(x).norm() ** 2,
    "masked mean": lambda p, x, y: each(p, x, y).sum() / (y >= 0).sum(),
    "clamped divisor": lambda p, x, y: each(p, x, y).sum() / (y >= 0).sum().clamp(min=1) + 0.01 * penalty(p),
    "divisor with epsilon": lambda p, x, y: each(p, x, y).sum() / ((y >= 0).float().sum() + 1e-6),
    "divisor in Python": lambda p, x, y: each(p, x, y).sum() / max(1, (y >= 0).sum().item()),
    "elements less padding": lambda p, x, y: each(p, x, y).sum() / (y.numel() - (y < 0).sum()).clamp(min=1),
    "weights of the rows": lambda p, x, y: (each(p, x, y) * x[:, 0].abs()).sum() / x[:, 0].abs().sum(),
    "own backward": lambda p, x, y: Reversed.apply(p.head(x).square().mean()) + each(p, x, y).sum(),
    "baseline without a gradient": with_a_baseline,
    "rare violations": lambda p, x, y: rare(p, x).mean() + rare(p, x).sum(),
    "gradient penalty": gradient_penalty,
    "selected rows": lambda p, x, y: p.net(x)[y >= 0].square().mean(),
    "selected labels": lambda p, x, y: F.cross_entropy(p.net(x)[y > 0], y[y > 0]),
    "penalty": lambda p, x, y: F.cross_entropy(p.net(x), y) + 0.01 * penalty(p),
    "sum and penalty": lambda p, x, y: each(p, x, y).sum() + penalty(p),
    "sum and mean": lambda p, x, y: each(p, x, y).sum() - p.head(x).mean() + 1,
    "two heads": lambda p, x, y: (F.cross_entropy(p.net(x), y) + F.cross_entropy(p.head(x), y, p.class_weights)) / 2,
    "stacked": lambda p, x, y: torch.stack([F.cross_entropy(p.net(x), y), F.l1_loss(p.head(x), x[:, :4])]).mean(),
    "learnt balance": lambda p, x, y: (
        F.cross_entropy(p.net(x), y) * (-p.log_scale).exp() + p.log_scale + p.head(x).abs().mean()
    ),
    "loop over rows": lambda p, x, y: sum(p.net(row).square().mean() for row in x) / len(x),
    "in place": in_place_total,
    "masked through a view": masked_through_a_view,
    "masked if needed": masked_if_needed,
    "pseudo-labels": pseudo_labels,
    "with a metric": with_a_metric,
    "checkpointed": lambda p, x, y: torch.utils.checkpoint.checkpoint(
        lambda x: F.cross_entropy(p.net(x), y) + p.head(x).mean(), x, use_reentrant=False
    ),
}

WRONG_LOSSES = {
    "in-batch negatives": lambda p, x, y: F.cross_entropy(p.net(x) @ p.head(x).T, torch.arange(len(x))),
    "root of a mean": lambda p, x, y: p.net(x).square().mean().sqrt(),
    "root of a mean of alike rows": lambda p, x, y: (p.net(x) / 1000 + 5).square().mean().sqrt(),
    "focal loss of a mean": lambda p, x, y: focal(F.cross_entropy(p.net(x), y.clamp(min=0))),
    "product of means": lambda p, x, y: p.net(x).square().mean() * p.head(x).abs().mean(),
    "dice": lambda p, x, y: 1 - (p.net(x).sigmoid() * (x[:, :4] > 0)).sum() / (p.net(x).sigmoid().sum() + 1),
    "maximum": lambda p, x, y: p.net(x).max(),
    "variance": lambda p, x, y: p.net(x).var(),
    "norm": lambda p, x, y: p.net(x).norm(),
    "batch norm": lambda p, x, y: F.cross_entropy(p.net(p.norm(x)), y),
    "centred": lambda p, x, y: p.net(x - x.mean(0)).square().mean(),
    "centred, with dropout": lambda p, x, y: p.net(F.dropout(x - x.mean(0))).square().mean(),
    "weights from the chunk": lambda p, x, y: (each(p, x, y) * ((y >= 0) / (y >= 0).sum())).sum(),
    "padded mean times rows": lambda p, x, y: F.cross_entropy(p.net(x), y) * len(x),
    "mean over a mean": lambda p, x, y: (p.net(x).abs() * x[:, :4].abs()).mean() / x[:, :4].abs().mean(),
    "class weights from the chunk": lambda p, x, y: F.cross_entropy(
        p.net(x), y, 1 / (1 + y.clamp(min=0).bincount(minlength=CLASSES))
    ),
    "norm of rare violations": lambda p, x, y: rare(p, x).norm(p=1),
    "rare violations, divided first": lambda p, x, y: (rare(p, x) / len(x)).sum(),
    "hardest half": lambda p, x, y: p.net(x).square().sum(1).topk((len(x) + 1) // 2).values.mean(),
    "sequence first": lambda p, x, y: F.cross_entropy(p.net(p.attention(x.view(-1, 2, 4)).flatten(1)), y),
}

RIGHT_FUNCTIONS = {
    "network": lambda p, x: p.net(x),
    "argmax": lambda p, x: p.net(x).argmax(1),
    "threshold": lambda p, x: (p.net(x) > 0).float(),
    "softmax by the chunk's maximum": lambda p, x: F.normalize((x - x.max()).exp(), p=1),
    "distances to a table as long as the batch": lambda p, x: torch.cdist(x, p.table),
    "nearest in that table": lambda p, x: (x @ p.table.T).topk(3).indices,
    "first rows of that table": lambda p, x: x[:, None] + p.table[:2],
    "batch first": lambda p, x: p.attention(x.view(-1, 2, 4).transpose(0, 1)).transpose(0, 1),
    "instance norm by batch_norm": lambda p, x: F.batch_norm(x[None], None, None, training=True)[0],
    "NumPy": lambda p, x: torch.from_numpy(x.detach().numpy().cumsum(1)),
    "infinities": lambda p, x: x.log(),
}

WRONG_FUNCTIONS = {
    "centred": lambda p, x: x - x.mean(0),
    "softmax": lambda p, x: x.softmax(0),
    "scaled by the maximum": lambda p, x: x / x.abs().max(),
    "argmax of centred rows": lambda p, x: (x - x.mean(0)).argmax(1),
    "above the median": lambda p, x: x[:, 0] > x[:, 0].median(),
    "clipped to a quantile": lambda p, x: x.clamp(max=x.quantile(0.99).item()),
    "cumulative": lambda p, x: x.cumsum(0),
    "differences": lambda p, x: x.diff(dim=0, prepend=x[:1]),
    "reversed": lambda p, x: x.flip(0),
    "ranks": lambda p, x: x.argsort(0),
    "over the length": lambda p, x: x / len(x),
    "positions": lambda p, x: x + torch.arange(len(x))[:, None],
    "a mask that ends late": lambda p, x: x * p.late_mask[: len(x)],
    "only with an outlier": lambda p, x: x / 2 if x.max() >= p.x.max() else x,
    "batch norm": lambda p, x: p.norm(x),
    "sequence-first LSTM": lambda p, x: p.lstm(x.view(-1, 2, 4))[0],
    "sequence-first attention": lambda p, x: p.attention(x.view(-1, 2, 4)),
    "that with dropout": lambda p, x: p.noisy_attention(x.view(-1, 2, 4)),
    "sampled from a softmax over rows": lambda p, x: torch.normal(x.softmax(0), 0.01),
}
