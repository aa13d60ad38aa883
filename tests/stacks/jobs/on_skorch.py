import sys

import torch
from skorch import NeuralNetRegressor
from skorch.callbacks import Callback

kept = []


class Look(Callback):
    def on_batch_end(self, net, y_pred, **_):
        if "leak" in sys.argv:
            kept.append(y_pred.detach())


net = NeuralNetRegressor(torch.nn.Linear(64, 512), max_epochs=8, batch_size=64, callbacks=[Look()], verbose=0)
net.fit(torch.randn(64 * 30, 64), torch.randn(64 * 30, 512))
