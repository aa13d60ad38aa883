import sys
import tempfile

import pytorch_pfn_extras as ppe
import torch
from pytorch_pfn_extras.training import extensions
from torch import nn

torch.manual_seed(0)
x = torch.randn(24000, 32)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :4].argmax(1)), batch_size=24)
model = nn.Sequential(*[layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())], nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), 1e-2)

with tempfile.TemporaryDirectory() as folder:
    log = extensions.LogReport()
    manager = ppe.training.ExtensionsManager({"main": model}, {"main": optimizer}, 1, extensions=[log], iters_per_epoch=len(loader), out_dir=folder)
    for inputs, labels in loader:
        with manager.run_iteration():
            loss = nn.functional.cross_entropy(model(inputs), labels)
            ppe.reporting.report({"train/loss": loss.detach() if "--detach" in sys.argv else loss})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
print(f"mean loss {log.log[-1]['train/loss']:.4f}")
