"""`resumable` for an Accelerator: all that it has prepared or registered, and the place in each loader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import deepspeed_state, global_batch, prepared_loaders, sampler
from .own_loop import Loader, LoopState
from .patches import refuse, wrap
from .position import Saved


class AcceleratorState(LoopState):
    def __init__(self, accelerator: Any) -> None:
        super().__init__()
        prepared_loaders.refuse_setup(accelerator)
        self._accelerator = accelerator
        self._take_up()
        for method in ("prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader"):
            wrap(accelerator, method, self._prepare)

    def _prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        self._take_up()
        return prepared

    def _take_up(self) -> None:
        accelerator = self._accelerator
        for model in accelerator._models[len(self._models) :]:
            self._add_model(model, deepspeed_state.savable_model(model) if deepspeed_state.is_engine(model) else None)
        engines = filter(deepspeed_state.is_engine, accelerator._models)
        engine_of = {id(engine.optimizer): engine for engine in engines}
        for optimizer in accelerator._optimizers[len(self._optimizers) :]:
            engine = engine_of.get(id(optimizer.optimizer))
            self._add_optimizer(optimizer.optimizer if engine is None else deepspeed_state.ZeroOptimizer(engine))
        self._loaders += map(_PreparedLoader, accelerator._dataloaders[len(self._loaders) :])
        self._refuse_a_schedule_that_follows_the_ranks()

    def _refuse_a_schedule_that_follows_the_ranks(self) -> None:
        follows = any(each.step_with_optimizer and not each.split_batches for each in self._accelerator._schedulers)
        if follows and sampler.holding and global_batch.may_change_size():
            refuse(
                "a global batch together with a prepared scheduler, which steps once for each rank",
                "use Accelerator(step_scheduler_with_optimizer=False)",
            )

    def _others(self) -> dict[str, Any]:
        accelerator = self._accelerator
        return {
            "schedulers": [*accelerator._schedulers],
            "scalers": [accelerator.scaler] if accelerator.scaler else [],
            "registered": [*accelerator._custom_objects],
            "step": accelerator.step,
        }

    def state_dict(self) -> dict[str, Any]:
        self._refuse_a_schedule_that_follows_the_ranks()  # The sampler may have been made since.
        if not self._accelerator.sync_gradients:
            raise ValueError("Gradients are still being accumulated: save only `if accelerator.sync_gradients`.")
        return super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._accelerator.step = state["step"]


class _PreparedLoader(Loader):
    def __init__(self, loader: Any) -> None:
        self._loader, self._position = loader, prepared_loaders.follow(loader, ahead=1)
        self.samples = self._position.stride * prepared_loaders.fetches_per_batch(loader)

    def state(self, generators_now: bytes) -> Saved:
        loader, position = self._loader, self._position
        if not position.is_iterated:
            return position.state(None) | {"epoch": loader.iteration, "is_at_the_end": False}
        if loader.end_of_dataloader:
            return position.state(None) | {"epoch": loader.iteration + 1, "is_at_the_end": True}
        per_batch = prepared_loaders.fetches_per_batch(loader)
        trained = max(0, position.fetched - 1) // per_batch * per_batch  # One batch is loaded ahead, perhaps in part.
        return position.state(trained, generators_now) | {"epoch": loader.iteration, "is_at_the_end": False}

    def resume(self, saved: Saved, is_own: bool) -> None:
        self._loader.iteration = saved["epoch"]
        self._position.resume(saved, is_own)
        if saved["is_at_the_end"]:
            # The program is still in that epoch, of which nothing is left.
            prepared_loaders.leave_out_an_epoch(self._loader)
