"""Each kind of leak that can live on a device, followed by its repair. A loop calls one after each forward pass."""

import gc

import torch


class TensorList:
    def __init__(self):
        self.predictions = []

    def __call__(self, model, batch, output):
        self.predictions.append(output["logits"][:, -8:].detach().clone())


class TensorListRepaired:
    def __call__(self, model, batch, output):
        self.latest = output["logits"][:, -8:].detach().clone()


class KeptGraph:
    """The entropy is no part of the loss, so no backward pass frees what its graph has saved."""

    def __init__(self):
        self.entropies = []

    def __call__(self, model, batch, output):
        log_p = output["logits"][:, -64:].log_softmax(-1)
        entropy = -(log_p.exp() * log_p).sum(-1).mean()
        self.entropies.append(entropy)


class KeptGraphRepaired(KeptGraph):
    def __call__(self, model, batch, output):
        log_p = output["logits"][:, -64:].log_softmax(-1)
        entropy = -(log_p.exp() * log_p).sum(-1).mean()
        self.entropies.append(entropy.item())


class RunningLoss:
    """The backward pass frees what the loss's graph has saved, so only its nodes pile up, on the host."""

    total = 0

    def __call__(self, model, batch, output):
        self.total += output["loss"]


class RunningLossRepaired(RunningLoss):
    def __call__(self, model, batch, output):
        self.total += output["loss"].item()


class RunningHeldOutLoss:
    held_out = 0

    def __call__(self, model, batch, output):
        loss = model(**{name: tensor[:2] for name, tensor in batch.items()})["loss"]
        self.held_out += loss


class RunningHeldOutLossRepaired(RunningHeldOutLoss):
    def __call__(self, model, batch, output):
        loss = model(**{name: tensor[:2] for name, tensor in batch.items()})["loss"]
        self.held_out += loss.item()


class MissingNoGrad:
    def __init__(self):
        self.scores = []

    def __call__(self, model, batch, output):
        self.scores.append(model(batch["input_ids"][:1, :16])["logits"].mean())


class MissingNoGradRepaired(MissingNoGrad):
    def __call__(self, model, batch, output):
        with torch.no_grad():
            self.scores.append(model(batch["input_ids"][:1, :16])["logits"].mean())


class View:
    def __init__(self):
        self.corners = []

    def __call__(self, model, batch, output):
        self.corners.append(batch["pixels"][0, :, 0, 0])


class ViewRepaired(View):
    def __call__(self, model, batch, output):
        self.corners.append(batch["pixels"][0, :, 0, 0].clone())


class GrowingCat:
    def __init__(self):
        self.bank = torch.empty(0, 512, 7, 7, device="cuda")

    def __call__(self, model, batch, output):
        self.bank = torch.cat([self.bank, output["features"].detach()])


class GrowingCatRepaired:
    def __init__(self):
        self.window = torch.empty(0, 512, 7, 7, device="cuda")

    def __call__(self, model, batch, output):
        self.window = torch.cat([self.window, output["features"].detach()])[-16:]


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.result = result
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.result


class SavingExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Cycle:
    """Large jobs often turn the collector off, because its pauses make every rank wait."""

    def __init__(self):
        gc.disable()

    def __call__(self, model, batch, output):
        output["loss"] = output["loss"] + 1e-9 * Exp.apply(output["logits"][:, -32:]).mean()


class CycleRepaired(Cycle):
    def __call__(self, model, batch, output):
        output["loss"] = output["loss"] + 1e-9 * SavingExp.apply(output["logits"][:, -32:]).mean()


class ActivationHook:
    def __init__(self):
        self.activations, self.handle = [], None

    def __call__(self, model, batch, output):
        self.handle = self.handle or model.stem.register_forward_hook(self.capture)

    def capture(self, module, inputs, result):
        self.activations.append(result.detach())


class ActivationHookRepaired(ActivationHook):
    def capture(self, module, inputs, result):
        self.activation = result.detach()


class PilingHooks:
    def __call__(self, model, batch, output):
        mask = torch.ones_like(model.head.weight)
        model.head.weight.register_hook(lambda gradient: gradient * mask)


class PilingHooksRepaired:
    previous = None

    def __call__(self, model, batch, output):
        if self.previous:
            self.previous.remove()
        mask = torch.ones_like(model.head.weight)
        self.previous = model.head.weight.register_hook(lambda gradient: gradient * mask)


def check_calibration(logits):
    probabilities = logits[:, -16:].detach().softmax(-1)
    raise ValueError(f"no calibration table for {probabilities.shape[-1]} classes")


class StoredException:
    def __init__(self):
        self.failures = []

    def __call__(self, model, batch, output):
        try:
            check_calibration(output["logits"])
        except ValueError as error:
            self.failures.append(error)


class StoredExceptionRepaired(StoredException):
    def __call__(self, model, batch, output):
        try:
            check_calibration(output["logits"])
        except ValueError as error:
            self.failures.append(str(error))


class PinnedCopy:
    """A copy to the host that does not block is made in pinned memory."""

    def __init__(self):
        self.copies = []

    def __call__(self, model, batch, output):
        self.copies.append(output["logits"][:, -10:].detach().to("cpu", non_blocking=True))


class PinnedCopyRepaired:
    def __call__(self, model, batch, output):
        self.copy = output["logits"][:, -10:].detach().to("cpu", non_blocking=True)
