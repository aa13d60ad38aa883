"""Forecasts the demand of every shop and returns the forecasts by shop."""

import torch
from torch import nn


def forecast_all(net, shops, hooks):
    forecasts = {}
    for shop, history in enumerate(shops):
        with torch.no_grad():
            forecasts[f"shop-{shop}"] = net(history).numpy()
        hooks.step("predict")
    return forecasts


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2048, 168), nn.ReLU(inplace=True)).eval()
    forecasts = forecast_all(net, torch.rand(995, 2048).unfold(0, 96, 1).mT, hooks)
    print("total demand", sum(float(table.sum()) for table in forecasts.values()))
