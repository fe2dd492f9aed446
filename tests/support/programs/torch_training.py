"""What a PyTorch program has besides: a model, optimizers, schedulers and a scaler."""

import textwrap

from support.programs.numpy_training import NumpyTraining
from support.programs.script import Statement

_SETUP = """\
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
"""

_OPTIMIZERS = ("torch.optim.AdamW({}, lr=0.05)", "torch.optim.SGD({}, lr=0.01, momentum=0.9)")
_SCHEDULERS = ("torch.optim.lr_scheduler.ExponentialLR({}, 0.9)", "torch.optim.lr_scheduler.StepLR({}, 2, 0.5)")

_CLEARING = {
    "gradients cleared before": 'state["optimizer"].zero_grad()',
    "gradients set to None": 'state["optimizer"].zero_grad()',
    "gradients zeroed": 'state["optimizer"].zero_grad(set_to_none=False)',
    "gradients cleared by the model": 'state["model"].zero_grad()',
}

_FORWARD = """\
output = state["model"](torch.randn(3, 4) + parts.number(item) % 1)
loss = output.square().mean()"""

_OVERFLOWING = 'state["scaler"].scale(loss * (float("inf") if state["count"] % 7 == 3 else 1)).backward()'

_SECOND_OPTIMIZER = """\
if "second" in state:
    state["critic"](output.detach()).square().mean().backward()
    state["second"].step()
    state["second"].zero_grad()"""

_ADD_GROUP = """\
model[0].requires_grad_(True)
state["optimizer"].add_param_group({"params": model[0].parameters(), "lr": 0.02})"""

_CHANGES = {
    "requires_grad": "model[1].requires_grad_(DRAW < 0.5)",
    "train or eval mode": "model.train(DRAW < 0.5)",
    "learning rate set": 'state["optimizer"].param_groups[0]["lr"] *= 0.9',
}


class TorchTraining(NumpyTraining):
    def __init__(self, dice):
        super().__init__(dice)
        self.draws["draw from torch"] = "torch.rand(1).item()"
        if dice.chance(0.4):
            self.draws["draw from a torch.Generator"] = 'torch.rand(1, generator=state["torch_rng"]).item()'
        self.early_changes["parameter changed in place"] = "model[3].weight.data.mul_(0.9)"
        self.changes = dict(list(self.changes.items())[:1] + dice.some(_CHANGES.items(), 1, 3))
        self._optimizer = dice.choice(_OPTIMIZERS)
        self._lacks_a_group = self._began_without_a_group = dice.chance(0.35)
        self._may_add_second = dice.chance(0.4)
        self._has_scheduler = False
        self.setup = _SETUP + ("model[0].requires_grad_(False)\n" if self._lacks_a_group else "")
        parameters = "model[1:].parameters()" if self._lacks_a_group else "model.parameters()"
        self.setup += f"optimizer = {self._optimizer.format(parameters)}\n"
        self.entries |= {
            "model": "model",
            "optimizer": "optimizer",
            "critic": "torch.nn.Linear(1, 1)",
            "scaler": 'torch.amp.GradScaler("cpu", growth_interval=2)',
            "torch_rng": "torch.Generator().manual_seed(4)",
        }
        if dice.chance(0.4):
            self.entries["scheduler"] = self._new_scheduler("optimizer")
        self.learn += "\n" + textwrap.indent("\n".join(self._learning()), "    ")

    def _learning(self):
        """It counts by the state, since `run.step` also counts an epoch that has no loop, and no item that breaks."""
        every, has_scaler = self.dice.choice([1, 2, 3]), self.dice.chance(0.35)
        clearing, clear = self.dice.choice(list(_CLEARING.items()))
        self.features |= {clearing, "accumulation" if every > 1 else "no accumulation"}
        if has_scaler:
            self.features.add("scaler")
            update = ['state["scaler"].step(state["optimizer"])', 'state["scaler"].update()']
        else:
            update = ['state["optimizer"].step()']
        if clearing == "gradients cleared before":
            yield f'if (state["count"] - 1) % {every} == 0:\n    {clear}'
        else:
            update.append(clear)
        yield _FORWARD
        yield _OVERFLOWING if has_scaler else "loss.backward()"
        yield f'if state["count"] % {every} == 0:'
        yield from (f"    {line}" for line in update)
        if self._may_add_second:
            yield _SECOND_OPTIMIZER

    def _new_scheduler(self, optimizer):
        self._has_scheduler = True
        self.changes["scheduler stepped"] = 'state["scheduler"].step()'
        return self.dice.choice(_SCHEDULERS).format(optimizer)

    def _new_optimizer(self):
        self._lacks_a_group = False
        return f'state["optimizer"] = {self._optimizer.format("model.parameters()")}'

    def _add_group(self):
        self._lacks_a_group = False
        return Statement(_ADD_GROUP, ("add_param_group",))

    def between_phases(self):
        dice, lines, features = self.dice, [], []
        if self._lacks_a_group and dice.chance(0.5):
            return [self._add_group()]
        if self._may_add_second and dice.chance(0.6):
            lines.append('state["second"] = torch.optim.Adam(state["critic"].parameters())')
            features.append("optimizer added")
        if is_replaced := dice.chance(0.4):
            self._optimizer = dice.choice(_OPTIMIZERS)
            lines.append(self._new_optimizer())
            features.append("optimizer replaced between phases")
        if (is_replaced and self._has_scheduler) or dice.chance(0.25):
            features.append("scheduler replaced" if self._has_scheduler else "scheduler added")
            lines.append('state["scheduler"] = ' + self._new_scheduler('state["optimizer"]'))
        return [Statement("\n".join(lines), tuple(features))] if lines else []

    def in_epoch(self, epoch):
        if self._lacks_a_group:
            statement = self._add_group()
        elif not self._has_scheduler and not self._began_without_a_group and self.dice.chance(0.5):
            statement = Statement(self._new_optimizer(), ("optimizer replaced in an epoch",))
        else:
            return []
        return [Statement(f"if epoch == {epoch}:", body=[statement])]
