import torch

# This Pyro asserts at import that torch is 1.x.
version, torch.__version__ = torch.__version__, "1.13.0"
import pyro
import pyro.distributions as dist
from pyro.infer import SVI, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta
from pyro.optim import Adam

torch.__version__ = version
pyro.set_rng_seed(0)
K = 6
readings = torch.randn(24000) + 4.0 * torch.randint(K, (24000,))


@config_enumerate
def model(readings):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(K)))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    with pyro.plate("regimes", K):
        centres = pyro.sample("centres", dist.Normal(4.0 * torch.arange(K), 3.0))
    with pyro.plate("readings", len(readings)):
        regime = pyro.sample("regime", dist.Categorical(weights))
        pyro.sample("reading", dist.Normal(centres[regime], spread), obs=readings)


guide = AutoDelta(pyro.poutine.block(model, hide=["regime", "reading"]))
svi = SVI(model, guide, Adam({"lr": 0.05}), TraceEnum_ELBO(max_plate_nesting=1))
for step in range(400):
    loss = svi.step(readings)
print(f"loss {loss:.2f}")
