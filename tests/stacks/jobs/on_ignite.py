import sys

import torch
from ignite.engine import Events, create_supervised_trainer

model = torch.nn.Linear(64, 512)
rows = torch.utils.data.TensorDataset(torch.randn(64 * 30, 64), torch.randn(64 * 30, 512))
optimizer = torch.optim.Adam(model.parameters())
trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
kept = []


@trainer.on(Events.ITERATION_COMPLETED)
def look(engine):
    if "leak" in sys.argv:
        kept.append(engine.state.batch[1])


trainer.run(torch.utils.data.DataLoader(rows, batch_size=64), max_epochs=8)
