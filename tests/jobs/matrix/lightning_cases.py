"""Each case gives a Trainer's arguments, and may name a `module`, `loader`, `validation` or `datamodule`."""

import importlib
import os
from functools import partial
from pathlib import Path

import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from . import data, records
from .data import BATCH, WORKERS

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))
callbacks, loggers = pl.callbacks, pl.loggers


class Module(pl.LightningModule):
    def __init__(self, note):
        super().__init__()
        self.note = note
        self.backbone = nn.Sequential(nn.Embedding(100, 8), nn.Flatten(), nn.Linear(32, 16), nn.BatchNorm1d(16))
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, 100))
        self.mean = torchmetrics.MeanMetric()

    def loss_of(self, batch):
        return nn.functional.cross_entropy(self.head(self.backbone(batch["input_ids"])), batch["labels"][:, 0])

    def on_train_batch_start(self, batch, index):
        self.note((self.current_epoch, index), batch, self.trainer.optimizers, self)

    def training_step(self, batch, index):
        loss = self.loss_of(batch[0] if isinstance(batch, list) else batch)
        self.mean(loss.detach())
        self.log("loss", loss, on_epoch=True, on_step=True, batch_size=BATCH, sync_dist=True)
        self.log("mean", self.mean, on_epoch=True, on_step=False, batch_size=BATCH)
        if index == 0:
            self.log("first", loss, on_epoch=True, on_step=False, batch_size=BATCH, reduce_fx="sum")
        return loss

    def validation_step(self, batch):
        # The best model is that of the second epoch.
        loss = self.loss_of(batch) + 10 * abs(self.current_epoch - 1)
        self.log("held_out", loss, batch_size=BATCH, sync_dist=True)
        self.log("each", loss, batch_size=BATCH, on_step=True, on_epoch=False)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01)
        return [optimizer], self.schedulers(optimizer)

    def schedulers(self, optimizer):
        return [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}]


class OnPlateau(Module):
    def setup(self, stage):
        self.mean.persistent(True)

    def schedulers(self, optimizer):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
        return [{"scheduler": plateau, "monitor": "loss"}, torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Prunable(Module):
    def __init__(self, note):
        super().__init__(note)
        self.mean = torchmetrics.SumMetric()  # Lightning 2.5.0 would try to prune a MeanMetric's `weight`.


class OneCycle(Module):
    def schedulers(self, optimizer):
        steps = self.trainer.estimated_stepping_batches  # This makes the loader, before the loops are restored.
        return [{"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps), "interval": "step"}]


class TwoOptimizers(Module):
    def __init__(self, note):
        super().__init__(note)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer, interval in zip(self.optimizers(), (1, 4), strict=True):
            if (index + 1) % interval == 0:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), 0.01) for part in (self.head, self.backbone)]


class UnfreezesItself(Module):
    """With hooks that set up what no state has, and that change what is saved."""

    def setup(self, stage):
        self.backbone.requires_grad_(False).eval()

    def on_train_start(self):
        self.head[1].reset_parameters()

    def on_train_epoch_start(self):
        self.head[0].p = 0.1 * self.current_epoch + float(torch.rand(())) / 10
        self.head[1].bias.data.mul_(0.5)
        self.log("dropout", self.head[0].p, reduce_fx="sum")
        if self.current_epoch == 1:
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.requires_grad_().train().parameters()})


class Throughput(Module):
    flops_per_batch = 10


class Counts(callbacks.Callback):
    def on_train_start(self, trainer, module):
        self.seen = torch.zeros(())

    def on_train_epoch_start(self, trainer, module):
        self.in_epoch = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seen, self.in_epoch = self.seen + batch["input_ids"].sum(), self.in_epoch + 1

    def state_dict(self):
        return dict(vars(self).items() - [(name, vars(self).get(name)) for name in ("log", "log_dict")])

    def load_state_dict(self, state):
        vars(self).update(state)


class Stops(callbacks.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 4


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch:
            self.unfreeze_and_add_param_group(module.backbone[2 * (2 - epoch) :], optimizer)


class ShardOfItsOwn(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.shard = data.rank()

    def state_dict(self):
        return {"shard": self.shard}

    def load_state_dict(self, state):
        self.shard = state["shard"]

    def train_dataloader(self):
        return DataLoader(torch.utils.data.Subset(data.Plain(50), range(self.shard * 10, self.shard * 10 + 10)), BATCH)

    def val_dataloader(self):
        return DataLoader(data.Plain(4), BATCH)


class Cursor(ShardOfItsOwn, torch.utils.data.IterableDataset):
    """Its stream goes on where its state says."""

    def __iter__(self):
        for _ in range(10):
            self.shard += 2
            yield data.Plain(100)[self.shard]

    def train_dataloader(self):
        return DataLoader(self, BATCH)


class NewSubsets(ShardOfItsOwn):
    def train_dataloader(self):
        chosen = (torch.randperm(50)[: data.size()] + self.trainer.current_epoch).tolist()
        return DataLoader(torch.utils.data.Subset(data.Augmented(100), chosen), BATCH, shuffle=True)

    def val_dataloader(self):
        return DataLoader(data.Plain(4 + 4 * self.trainer.current_epoch), BATCH)


def having(name, *args, module=Module, **options):
    return lambda: {"callbacks": [getattr(callbacks, name)(*args, **options)], "module": module}


def mlflow_logger(uri=None):
    return {"logger": loggers.MLFlowLogger(tracking_uri=uri)}


def loading(loader, workers):
    validation = DataLoader(data.Augmented(4 * data.ranks()), BATCH, **workers)
    return {"loader": loader(**workers), "validation": validation}


BEST = {"monitor": "held_out"}
CALLBACKS = {
    "BackboneFinetuning": having("BackboneFinetuning", 1, train_bn=False),
    "BaseFinetuning": lambda: {"callbacks": [Unfreezes()]},
    "Callback": lambda: {"callbacks": [Counts()]},
    "Callback, that stops the run": lambda: {"callbacks": [Stops()]},
    "DeviceStatsMonitor": having("DeviceStatsMonitor"),
    "EarlyStopping": lambda: having("EarlyStopping", "held_out", patience=1)() | {"max_epochs": 9},
    "EarlyStopping, before min_epochs": lambda: (
        having("EarlyStopping", "held_out", 100, 1)() | {"min_epochs": 3, "max_epochs": 9}
    ),
    "EMAWeightAveraging": having("EMAWeightAveraging", decay=0.5),
    "GradientAccumulationScheduler": lambda: (
        having("GradientAccumulationScheduler", {0: 3, 1: 2, 2: 1})() | {"accumulate_grad_batches": 1}
    ),
    "LambdaCallback": having(
        "LambdaCallback", on_train_epoch_start=lambda _, module: module.head[1].reset_parameters()
    ),
    "LearningRateMonitor": having("LearningRateMonitor", log_momentum=True),
    "LearningRateMonitor, by epoch": having("LearningRateMonitor", "epoch"),
    "ModelCheckpoint": having("ModelCheckpoint", **BEST),
    "ModelCheckpoint, top two and last": having("ModelCheckpoint", "models", save_top_k=2, save_last=True, **BEST),
    "ModelCheckpoint, under one name": having("ModelCheckpoint", filename="best", **BEST),
    "ModelCheckpoint, by steps": having("ModelCheckpoint", every_n_train_steps=2),
    "ModelPruning": having(
        "ModelPruning", "random_unstructured", amount=0.2, parameter_names=["weight"], module=Prunable
    ),
    "ModelSummary": having("ModelSummary"),
    "OnExceptionCheckpoint": lambda: {"callbacks": [callbacks.ModelCheckpoint(), callbacks.OnExceptionCheckpoint(".")]},
    "RichModelSummary": having("RichModelSummary"),
    "RichProgressBar": lambda: having("RichProgressBar")() | {"enable_progress_bar": True},
    "SpikeDetection": having("SpikeDetection", window=3, warmup=2, rtol=100),
    "StochasticWeightAveraging": having("StochasticWeightAveraging", 0.02, 1, annealing_epochs=2),
    "TQDMProgressBar": lambda: having("TQDMProgressBar")() | {"enable_progress_bar": True},
    "ThroughputMonitor": having("ThroughputMonitor", lambda batch: BATCH, module=Throughput, window_size=2),
    "Timer": having("Timer", "01:00:00:00"),
    "WeightAveraging": having("WeightAveraging"),
}
REFUSED = {"BatchSizeFinder", "LearningRateFinder"}
NOT_FOR_TRAINING = {"BasePredictionWriter", "Checkpoint", "ProgressBar"}

LOGGERS = {
    "TensorBoardLogger": lambda: {"logger": True},
    "CSVLogger, with a version": lambda: {"logger": loggers.CSVLogger(".", version="fixed")},
    "MLFlowLogger": lambda: mlflow_logger() | {"callbacks": [callbacks.ModelCheckpoint(**BEST)]},
    "MLFlowLogger, shared": lambda: mlflow_logger((Path.cwd().parent / "mlruns").as_uri()),
    "WandbLogger": lambda: {"logger": loggers.WandbLogger(offline=True)},
}

OPTIONS = {
    "accumulate_grad_batches": {"accumulate_grad_batches": 3},
    "check_val_every_n_epoch": {"check_val_every_n_epoch": 2},
    "gradient_clip_val": {"gradient_clip_val": 0.1},
    "limit_train_batches": {"limit_train_batches": 3},
    "limit_val_batches": {"limit_val_batches": 1},
    "log_every_n_steps": {"log_every_n_steps": 2},
    "max_steps": {"max_steps": 8, "max_epochs": -1},
    "num_sanity_val_steps": {"num_sanity_val_steps": -1},
    "overfit_batches": {"overfit_batches": 3},
    "precision": {"precision": "bf16-mixed"},
    "use_distributed_sampler": {"use_distributed_sampler": False},
    "val_check_interval": {"val_check_interval": 3},
    "val_check_interval, across epochs": {"val_check_interval": 4, "check_val_every_n_epoch": None},
}
PERSISTENT = WORKERS["persistent workers"]
PROGRAMS = {
    "reload_dataloaders_every_n_epochs": lambda: {"reload_dataloaders_every_n_epochs": 2, "datamodule": NewSubsets()},
    "limit_train_batches, persistent workers": lambda: (
        loading(data.SAMPLERS["RandomSampler"], PERSISTENT) | {"limit_train_batches": 3, "limit_val_batches": 1}
    ),
    "two loaders": lambda: {
        "loader": [DataLoader(data.Augmented(n), BATCH, True) for n in (data.size(), 6 * data.ranks())]
    },
    "a data module for each rank": lambda: {"datamodule": ShardOfItsOwn(), "use_distributed_sampler": False},
    "a data module with a cursor": lambda: {"datamodule": Cursor()},
    "manual optimisation": lambda: {"module": TwoOptimizers, "accumulate_grad_batches": 1},
    "hooks that unfreeze and reset": lambda: {"module": UnfreezesItself},
    "OneCycleLR": lambda: {"module": OneCycle},
    "ReduceLROnPlateau": lambda: {"module": OnPlateau},
}
LOADERS = {
    f"{name}, {how}": partial(loading, loader, WORKERS[how])
    for name, loader in (data.SAMPLERS | data.OWN_LOADERS).items()
    for how in data.worker_modes(name)
}
GROUPS = {
    "callbacks": {name: case for name, case in CALLBACKS.items() if hasattr(callbacks, name.partition(",")[0])},
    "loggers": LOGGERS,
    "options": {name: partial(dict, options) for name, options in OPTIONS.items()} | PROGRAMS,
    "loaders": LOADERS,
}


def train(case, prepare, note, after_training):
    pl.seed_everything(0, workers=True, verbose=False)
    options = case()
    module, datamodule = options.pop("module", Module)(note), options.pop("datamodule", None)
    loaders = (
        options.pop("loader", DataLoader(data.Augmented(), BATCH, shuffle=True)),
        options.pop("validation", DataLoader(data.Augmented(4 * data.ranks()), BATCH)),
    )
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "log_every_n_steps": 1,
        "logger": loggers.CSVLogger("."),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(**defaults | options)
    prepare(trainer).fit(module, *() if datamodule else loaders, datamodule=datamodule)
    after_training()
    best = trainer.checkpoint_callback.best_model_path
    result = {
        "weights": module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "steps": trainer.global_step,
        "callbacks": {callback.state_key: callback.state_dict() for callback in trainer.callbacks},
        "metrics": trainer.callback_metrics,
        "best": torch.load(best, weights_only=False)["state_dict"],
    }
    if trainer.is_global_zero:
        if isinstance(trainer.logger, loggers.WandbLogger):
            trainer.logger.experiment.finish()
        if isinstance(trainer.logger, loggers.MLFlowLogger):
            result["mlflow"] = records.mlflow_runs(trainer.logger._tracking_uri)
        result["logs"] = records.logs_in(".")
    return result
