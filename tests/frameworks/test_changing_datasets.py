"""A dataset that a hook changes at each epoch's start, as for a curriculum, read by workers."""

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, Dataset

from trainer_hooks.lightning import ElasticTrainer as LightningTrainer
from trainer_hooks.transformers import ElasticTrainer as TransformersTrainer

pytestmark = pytest.mark.filterwarnings("ignore")


class Curriculum(Dataset):
    level = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"level": torch.tensor(float(self.level))}


class Model(lightning.LightningModule):
    def __init__(self, dataset):
        super().__init__()
        self.dataset, self.levels = dataset, []
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, level):
        self.levels.append(int(level))
        return {"loss": (self.weight * level).mean()}

    def training_step(self, batch):
        return self(**batch)

    def on_train_epoch_start(self):
        self.dataset.level += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_lightnings_workers_see_it(tmp_path):
    model = Model(Curriculum())
    trainer = LightningTrainer(
        max_epochs=3, accelerator="cpu", default_root_dir=tmp_path, enable_progress_bar=False
    )
    trainer.fit(model, DataLoader(model.dataset, num_workers=1))
    assert model.levels == [1, 1, 2, 2, 3, 3]


def test_the_workers_of_transformers_see_it(tmp_path):
    class NextLevel(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, model, **__):
            model.on_train_epoch_start()

    model = Model(Curriculum())
    options = {"per_device_train_batch_size": 1, "dataloader_num_workers": 1, "use_cpu": True}
    args = transformers.TrainingArguments(str(tmp_path), save_strategy="no", **options)
    TransformersTrainer(model, args, train_dataset=model.dataset, callbacks=[NextLevel]).train()
    assert model.levels == [1, 1, 2, 2, 3, 3]
