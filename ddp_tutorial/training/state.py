"""Everything that a run needs in order to resume as if it had never stopped.

The dict keys in this file are stored in snapshots. docs/formats.md describes them.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ddp_tutorial.data.batches import BatchSource
from ddp_tutorial.data.randomness import get_rng_states, seed_rngs, set_rng_states
from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.data_fingerprint import Fingerprint, is_other_data, take_fingerprint
from ddp_tutorial.training.hyperparameters import (
    optimizer_hyperparameters,
    overridden_hyperparameters,
    saved_hyperparameters,
    schedule_difference,
    scheduler_hyperparameters,
)
from ddp_tutorial.training.layers import (
    load_uncompiled_state_dict,
    named_params,
    uncompiled_name,
    uncompiled_state_dict,
)
from ddp_tutorial.training.model_changes import ModelChanges
from ddp_tutorial.training.runlog import RunLog
from ddp_tutorial.training.snapshot import START_OVER, to_portable
from ddp_tutorial.training.train_step import TrainStep
from ddp_tutorial.world import on_rank_0, rank_and_size

KEEP_THE_WEIGHTS = "load the snapshot's ['model'] into the model and train into another folder"


class RunState:
    """Converts a run to a snapshot's contents, and back."""

    def __init__(
        self, train_step: TrainStep, batches: BatchSource, seed: int, path: Path | None
    ) -> None:
        self.train_step = train_step
        self.batches = batches
        self.seed = seed
        self.path = path
        self.model = train_step.model
        self.optimizer = train_step.optimizer
        self.log = RunLog()
        self.model_changes = ModelChanges(self.model)
        self.on_epoch_is_pending = False
        self.initial_param_groups = self.param_group_names()
        self.initial_hyperparameters: dict[str, Any] | None = None
        self.data_fingerprints: dict[str, Fingerprint] = {}
        self.settings = {
            "global batch size": batches.global_batch_size,
            "seed": seed,
            **batches.resume_settings(),
            "optimizer": type(train_step.optimizer).__name__,
            "scheduler": type(train_step.scheduler).__name__,
        }

    def param_group_names(self) -> list[list[str | None]]:
        """Return the names in each parameter group, with None for a parameter outside the model."""
        names = {id(param): name for name, param in named_params(self.model).items()}
        groups = self.optimizer.param_groups
        return [[names.get(id(param)) for param in group["params"]] for group in groups]

    def hyperparameters(self) -> dict[str, Any]:
        schedule = scheduler_hyperparameters(self.train_step.scheduler)
        for name, stateful in self.train_step.extra_state.items():
            if isinstance(stateful, torch.optim.lr_scheduler.LRScheduler):
                schedule |= scheduler_hyperparameters(stateful, prefix=f"{name}.")
        optimizer = optimizer_hyperparameters(self.optimizer.param_groups)
        return {"optimizer": optimizer, "schedule": schedule}

    def update_data_fingerprint(self) -> None:
        """Keep two, so that a run resumes on its data as built, or as on_epoch has left it."""
        if self.path:
            fingerprint = on_rank_0(lambda: take_fingerprint(self.batches))
            self.data_fingerprints.setdefault("first", fingerprint)
            self.data_fingerprints["now"] = fingerprint

    def state_dict(self) -> dict[str, Any]:
        """Return the state that is the same on all ranks."""
        train_step = self.train_step
        return {
            "model": state_dict_of(self.model),
            "optimizer": state_dict_of(self.optimizer),
            "scheduler": state_dict_of(train_step.scheduler),
            "scaler": state_dict_of(train_step.scaler),
            "extra state": {
                name: state_dict_of(stateful) for name, stateful in train_step.extra_state.items()
            },
            "outside weights": [
                param.detach() for param in train_step.replica.params_outside_model()
            ],
            "groups": {"first": self.initial_param_groups, "now": self.param_group_names()},
            "first tuning": self.initial_hyperparameters,
            "tuning": self.hyperparameters(),
            "count a sample": train_step.tokens_per_sample,
            "owes on_epoch": self.on_epoch_is_pending,
            "step": train_step.global_step,
            "settings": self.settings,
            "layout": self.batches.mid_epoch_settings(),
            "data fingerprint": self.data_fingerprints,
        }

    def rank_state_dict(self) -> dict[str, Any]:
        """Return the state that may differ between ranks."""
        return {
            "random": get_rng_states(self.train_step.device),
            "model changes": to_portable(self.model_changes.state_dict()),
        }

    def mismatch(self, reason: str, advice: str = START_OVER) -> UsageError:
        return UsageError(f"{self.path} does not match this run: {reason}. {advice}")

    def require_compatible(self, snapshot: dict[str, Any]) -> None:
        self.require_same_settings(snapshot)

        saved_fingerprints = snapshot.get("data fingerprint", {}).values()
        differences = [
            is_other_data(saved, self.data_fingerprints["now"]) for saved in saved_fingerprints
        ]
        if differences and all(differences):
            raise self.mismatch(
                "it was trained on other data, or with other preprocessing",
                "If the data is generated or split at random, seed that. Otherwise use another "
                "output folder. To keep the weights, load the snapshot's ['model'] first.",
            )

        for name in snapshot.get("extra state", {}).keys() - self.train_step.extra_state.keys():
            raise self.mismatch(f"it has {name!r} in extra_state, which the next save would lose")

        # The script may build the groups as the run began, or as on_epoch has left them.
        saved_groups = [unordered(groups) for groups in snapshot.get("groups", {}).values()]
        if saved_groups and unordered(self.initial_param_groups) not in saved_groups:
            raise self.mismatch("its optimizer has other parameters, or other parameter groups")

        difference = schedule_difference(
            self.hyperparameters(), snapshot.get("first tuning"), saved_hyperparameters(snapshot)
        )
        if difference:
            raise self.mismatch(difference, f"Keep the schedule, or {KEEP_THE_WEIGHTS}.")

    def require_same_settings(self, snapshot: dict[str, Any]) -> None:
        saved = dict(snapshot["settings"])
        current = dict(self.settings)
        is_mid_epoch = snapshot["step"] % len(self.batches) != 0
        if is_mid_epoch:
            saved |= snapshot.get("layout", {})
            current |= self.batches.mid_epoch_settings()
        saved |= tensor_shapes(snapshot["model"])
        current |= tensor_shapes(state_dict_of(self.model))

        # Lazy parameters, and some buffers, take their shape from what is loaded into them.
        lazy_names = [name for name, param in self.model.named_parameters() if is_lazy(param)]
        buffer_names = [name for name, _ in self.model.named_buffers()]
        for key in map(shape_key, lazy_names + buffer_names):
            if key in saved:
                current[key] = saved[key]

        for key in current | saved:
            if current.get(key) != saved.get(key):
                name = key.replace("steps an epoch", "the number of steps per epoch")
                raise self.mismatch(
                    f"{name} is {saved.get(key, 'absent')} in the snapshot "
                    f"but {current.get(key, 'absent')} in this run"
                )

    def start_new_run(self) -> None:
        if self.path:
            self.initial_hyperparameters = self.hyperparameters()
        self.restore_or_seed_rngs([])

    def load(self, snapshot: dict[str, Any]) -> list[str]:
        """Restore the run, and return warnings for the user."""
        train_step = self.train_step
        warnings = self.resume_warnings(snapshot)
        self.initial_hyperparameters = snapshot.get("first tuning")
        if "data fingerprint" in snapshot:
            self.data_fingerprints["first"] = snapshot["data fingerprint"]["first"]
        if "groups" in snapshot:
            self.restore_param_groups(snapshot["groups"]["now"])
            self.initial_param_groups = snapshot["groups"]["first"]

        statefuls = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": train_step.scheduler,
            "scaler": train_step.scaler,
        }
        for name, stateful in statefuls.items():
            if snapshot.get(name):  # A disabled scaler saves nothing.
                self.load_state_dict_of(name, stateful, snapshot[name])
        if changes_per_rank := snapshot.get("model changes"):
            rank, world_size = rank_and_size()
            changes = changes_per_rank[rank if len(changes_per_rank) == world_size else 0]
            self.load_state_dict_of("model", self.model_changes, changes)
        for name, state_dict in snapshot.get("extra state", {}).items():
            self.load_state_dict_of(name, train_step.extra_state[name], state_dict)
        outside_params = train_step.replica.params_outside_model()
        for param, saved in zip(outside_params, snapshot.get("outside weights", [])):
            if param.shape != saved.shape:
                raise self.mismatch("a parameter outside the model has another shape")
            param.detach().copy_(saved)

        train_step.global_step = snapshot["step"]
        train_step.tokens_per_sample = snapshot.get("count a sample", 0)
        self.on_epoch_is_pending = snapshot.get("owes on_epoch", False)
        self.log.restore(snapshot["log"])
        self.restore_or_seed_rngs(snapshot["random"])
        return warnings

    def resume_warnings(self, snapshot: dict[str, Any]) -> list[str]:
        warnings = []
        overridden = overridden_hyperparameters(
            self.hyperparameters(), snapshot.get("first tuning"), saved_hyperparameters(snapshot)
        )
        if overridden:
            warnings.append(
                f"The snapshot overrides the optimizer's settings: {'; '.join(overridden)}. "
                f"To change that, set it in on_epoch, or {KEEP_THE_WEIGHTS}."
            )
        not_restored = [
            f"extra_state[{name!r}]"
            for name in self.train_step.extra_state
            if name not in snapshot.get("extra state", {})
        ]
        if changes_per_rank := snapshot.get("model changes"):
            not_restored += changes_per_rank[0]["lost"]
        if "outside weights" not in snapshot and self.train_step.replica.params_outside_model():
            not_restored.append("the parameters outside the model")
        if not_restored:
            warnings.append(f"Not in the snapshot, so not restored: {', '.join(not_restored)}")
        return warnings

    def restore_param_groups(self, saved_groups: list[list[str | None]]) -> None:
        """Give the optimizer its parameters in the saved order, with any that the run added."""
        if saved_groups == self.initial_param_groups:
            return
        params = named_params(self.model)
        outside_params = self.train_step.replica.params_outside_model()
        if sum(names.count(None) for names in saved_groups) != len(outside_params):
            raise self.mismatch(
                "the run gave its optimizer parameters that are not in the model, by adding them "
                "or by replacing a layer. Make the same change before calling fit"
            )
        # The optimizer's load_state_dict() fills in each group's hyperparameters.
        self.optimizer.param_groups[:] = [
            {"params": [params[name] if name else outside_params.pop(0) for name in names]}
            for names in saved_groups
        ]

    def load_state_dict_of(self, name: str, stateful: Any, state_dict: dict[str, Any]) -> None:
        try:
            if isinstance(stateful, nn.Module):
                load_uncompiled_state_dict(stateful, state_dict)
            else:
                stateful.load_state_dict(state_dict)
        except (ValueError, RuntimeError, KeyError) as error:
            raise self.mismatch(f"its {name} cannot be loaded ({error})") from None

    def restore_or_seed_rngs(self, states_per_rank: list[dict]) -> None:
        """Saved RNG states are of use only to the same number of ranks."""
        rank, world_size = rank_and_size()
        device = self.train_step.device
        if len(states_per_rank) == world_size:
            set_rng_states(states_per_rank[rank], device)
        else:
            seed_rngs("rank", self.seed, rank, self.train_step.global_step, device=device)


def state_dict_of(stateful: Any) -> Any:
    if isinstance(stateful, nn.Module):
        return uncompiled_state_dict(stateful)
    return None if stateful is None else stateful.state_dict()


def unordered(param_groups: list[list[str | None]]) -> list[Counter]:
    return [Counter(names) for names in param_groups]


def shape_key(name: str) -> str:
    return f"the shape of {uncompiled_name(name)}"


def tensor_shapes(state_dict: dict[str, Any]) -> dict[str, tuple]:
    return {
        shape_key(name): () if is_lazy(value) else tuple(getattr(value, "shape", ()))
        for name, value in state_dict.items()
    }
