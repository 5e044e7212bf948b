"""Real optimizers whose state shows which parameter it belongs to."""

from types import SimpleNamespace

import numpy as np
import torch


def stepped(optimizer):
    """One step that moves nothing, on random weights that are their own gradients. `exp_avg` is a tenth."""
    torch.manual_seed(0)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for each in group["params"]:
            if each.requires_grad:
                each.grad = each.detach().normal_().clone()
    optimizer.step()
    return optimizer


def trainers_optimizer(model, folder, **arguments):
    """The one that transformers' Trainer makes."""
    from transformers import Trainer, TrainingArguments

    trainer = Trainer.__new__(Trainer)  # A whole one takes longer to build than these models do.
    args = TrainingArguments(folder, use_cpu=True, report_to=[], **{"optim": "adamw_torch"} | arguments)
    vars(trainer).update(model=model, args=args, optimizer=None, optimizer_cls_and_kwargs=None)
    vars(trainer).update(model_wrapped=model, accelerator=SimpleNamespace())
    return trainer.create_optimizer()


def save_step(model, optimizer, folder, **options):
    stepped(optimizer)
    model.save_pretrained(folder, **options)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return folder


def wrong_names(state, weights, model):
    """Those of a `stepped` optimizer whose values are not those of the weight that they name."""
    known = {name: each.detach().numpy() for name, each in model.named_parameters()} | weights.to_numpy()
    means = {
        name.removesuffix(".exp_avg"): each for name, each in state.select("*.exp_avg").to_numpy().items()
    }
    assert len(means) == sum(each.requires_grad for each in model.parameters())
    return [name for name, mean in means.items() if not np.allclose(mean * 10, known[name], 1e-4, 1e-6)]
