import os
from multiprocessing import forkserver

import psutil
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from kit.data import ForkSafeLoaders, make_loader


class Safe(ForkSafeLoaders, Trainer):
    pass


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.makers = []

    def forward(self, x, maker, labels):
        self.makers += map(tuple, maker.tolist())
        logits = super().forward(x)
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def signed(count):
    class Rows:
        def __len__(self):
            return count

        def __getitem__(self, index):
            x = torch.tensor([float(index)])
            return {"x": x, "labels": x, "maker": torch.tensor([os.getpid(), os.getppid()])}

    return Rows()


def by_forkserver(makers):
    parents = {psutil.Process(parent) for _, parent in makers}
    return len(parents) == 1 and "forkserver" in " ".join(parents.pop().cmdline())


@pytest.fixture(scope="module", autouse=True)
def warm_forkserver():
    """Or each of the Trainer's workers would import transformers for itself, for seconds."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["kit.data", "transformers.trainer_utils"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "connect_to_new_process", server.connect_to_new_process)
        yield


@pytest.fixture
def device(xla, request):
    return xla or request.getfixturevalue("cpu")


@pytest.fixture
def make_trainer(tmp_path, device):
    def make(workers=1, **options):
        options |= device.trainer_arguments() | {"dataloader_num_workers": workers}
        arguments = TrainingArguments(
            str(tmp_path), num_train_epochs=1, report_to=[], save_strategy="no", **options
        )
        return Safe(
            Model(),
            arguments,
            data_collator=torch.utils.data.default_collate,
            train_dataset=signed(8),
            eval_dataset={"a": signed(3), "b": signed(5)},
        )

    return make


def makers_during(trainer, action):
    trainer.model.makers.clear()
    action()
    return list(trainer.model.makers)


def test_all_three_loaders_use_the_forkserver(make_trainer):
    trainer = make_trainer()
    for action in (trainer.train, trainer.evaluate, lambda: trainer.predict(signed(8))):
        makers = makers_during(trainer, action)
        assert len(makers) == 8
        assert by_forkserver(makers)


def test_persistent_eval_loaders_are_kept_by_name(make_trainer):
    trainer = make_trainer(dataloader_persistent_workers=True)
    first = makers_during(trainer, trainer.evaluate)
    assert len(first) == 3 + 5
    assert len(set(first)) == 2
    assert makers_during(trainer, trainer.evaluate) == first
    for count in (2, 4):  # an unnamed data set never gets another's loader
        assert len(makers_during(trainer, lambda n=count: trainer.evaluate(signed(n)))) == count


def test_no_workers_need_no_context(make_trainer):
    trainer = make_trainer(workers=0)
    assert {pid for pid, _ in makers_during(trainer, trainer.evaluate)} == {os.getpid()}


def test_the_wrong_order_of_bases_is_refused():
    with pytest.raises(TypeError, match="before Trainer"):
        type("Wrong", (Trainer, ForkSafeLoaders), {})


@pytest.mark.parametrize("iterable", [False, True])
def test_the_start_method_survives_accelerate_and_a_resume(make_trainer, iterable):
    rows = signed(6)

    class Stream(IterableDataset):
        def __iter__(self):
            return (rows[n] for n in range(6))

    accelerator: Accelerator = make_trainer().accelerator
    loader = accelerator.prepare(make_loader(Stream() if iterable else rows, 2, workers=2))
    for batches, first in ((list(loader), 0), (list(skip_first_batches(loader, 1)), 2)):
        assert torch.cat([b["x"].cpu() for b in batches]).flatten().tolist() == [*range(first, 6)]
        assert by_forkserver([batch["maker"][0].tolist() for batch in batches])
