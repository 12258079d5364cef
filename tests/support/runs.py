"""The state that the runs in `tests/fixtures/run-*` hold. Two stages saved it as step 5."""

import torch
from torch import nn

import meshstore.sync as ts


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def stage_state(rank, is_saved, has_unmarked=False):
    model = nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)})
    value = float(is_saved * (rank + 1))
    for parameter in model.parameters():
        parameter.grad = torch.full_like(nn.init.constant_(parameter, value), 4.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=value / 4, momentum=0.5)
    if is_saved:
        optimizer.step()
    state = {
        "model": model,
        "optimizer": optimizer,
        "average": Holder({f"layer{rank}.weight": torch.full((2,), value)}),
        "position": ts.PerRank(value),
        "table": {2**63: torch.full((2,), float(is_saved))},
    }
    if has_unmarked:
        state["loader"] = Holder({f"worker{rank}": 1, "seen": value} if is_saved else {})
    return state
