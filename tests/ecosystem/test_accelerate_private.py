"""Each undocumented part of Accelerate that statekeep uses is still there, and does what it did."""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from statekeep.adapters.accelerate import private


def test_a_loaders_insides():
    config = DataLoaderConfiguration(dispatch_batches=True, non_blocking=True)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(DataLoader(range(5), 2, drop_last=True))
    assert type(private.inner_loader(loader)) is DataLoader
    assert private.drops_last(loader)
    assert private.is_non_blocking(loader)
    assert private.prepared_loaders(accelerator) == [loader]
    assert loader.submesh_tp is None
    assert not private.repeats_batches(loader)
    private.make_active(loader)
    private.make_active(loader)
    assert accelerator.gradient_state.active_dataloader is loader
    assert private.active_loaders().count(loader) == 1
    private.make_inactive(loader)
    assert loader not in private.active_loaders()


def test_torchdatas_first_iterator():
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
    loader = accelerator.prepare(DataLoader(range(2)))
    assert private.has_unused_iterator(loader)
    private.mark_iterator_as_used(loader)
    assert not private.has_unused_iterator(loader)
    assert len(list(loader)) == 2
    loader.load_state_dict(finished := loader.state_dict())
    assert private.is_past_the_end(finished)
    private.open_loaded_state(loader, finished)
    assert loader.state_dict() is finished
    assert not private.has_unused_iterator(loader)


def test_an_accelerators_insides():
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    accelerator.register_for_checkpointing(scheduler)
    assert list(private.members(accelerator).values()) == [[model], [optimizer], [scheduler], [scheduler]]
    assert private.has_made_an_accelerator()
    assert private.is_set_up(accelerator)
    private.set_step_was_skipped(optimizer, True)
    assert optimizer.step_was_skipped
