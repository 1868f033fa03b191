"""Comparing the hyperparameters that a script asks for with those in its snapshot.

Each set is a dict with the keys "optimizer" and "schedule". There are three: the `requested` ones
of this script, the `initial` ones with which the saved run began, and the `saved` ones that it had
reached. A snapshot may lack the initial ones.
"""

from typing import Any

from ddp_tutorial.training.tensors import is_plain, map_leaves

# A scheduler never changes these, so they can be compared without the initial hyperparameters.
SCHEDULE_LENGTH_KEYS = {"T_max", "T_0", "total_iters", "total_steps", "milestones", "_milestones"}
# These record a scheduler's progress, or are copied from the optimizer.
SCHEDULE_PROGRESS_KEYS = {"last_epoch", "_step_count", "T_cur", "base_lrs", "_last_lr"}


def optimizer_hyperparameters(param_groups: list[dict[str, Any]]) -> dict[str, Any]:
    hyperparameters = {}
    for index, group in enumerate(param_groups):
        suffix = f" of group {index}" if index else ""
        for name in group.keys() - {"params", "param_names"}:
            value = as_python_numbers(group[name])
            if is_plain(value):
                hyperparameters[name + suffix] = value
    return dict(sorted(hyperparameters.items()))


def scheduler_hyperparameters(scheduler: Any, prefix: str = "") -> dict[str, Any]:
    if scheduler is None:
        return {}
    schedulers = [scheduler, *getattr(scheduler, "_schedulers", [])]
    hyperparameters = {"class": " ".join(type(each).__name__ for each in schedulers)}
    hyperparameters |= as_python_numbers(flatten_scheduler_state(scheduler.state_dict()))
    return {prefix + name: value for name, value in hyperparameters.items()}


def saved_hyperparameters(snapshot: dict[str, Any]) -> dict[str, Any]:
    if "tuning" in snapshot:
        return snapshot["tuning"]
    return {
        "optimizer": optimizer_hyperparameters(snapshot["optimizer"]["param_groups"]),
        "schedule": flatten_scheduler_state(snapshot["scheduler"] or {}),
    }


def as_python_numbers(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, value)


def flatten_scheduler_state(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Include the keys of chained schedulers, under names such as `0.T_max`."""
    flat = {name: value for name, value in state_dict.items() if name != "_schedulers"}
    for index, chained in enumerate(state_dict.get("_schedulers", [])):
        for name, value in flatten_scheduler_state(chained).items():
            flat[f"{index}.{name}"] = value
    return flat


def overridden_hyperparameters(requested: dict, initial: dict | None, saved: dict) -> list[str]:
    """Describe the optimizer hyperparameters that the script changed but the snapshot overrides."""
    initial_values = (initial or saved)["optimizer"]
    overridden = []
    for name, value in requested["optimizer"].items():
        # A scheduler overwrites lr, and keeps the script's value as initial_lr.
        if name not in saved["optimizer"] or f"initial_{name}" in requested["optimizer"]:
            continue
        saved_value = saved["optimizer"][name]
        if value not in (initial_values.get(name, saved_value), saved_value):
            overridden.append(
                f"{name.replace('initial_lr', 'lr')} stays {saved_value}, not {value}"
            )
    return overridden


def schedule_difference(requested: dict, initial: dict | None, saved: dict) -> str | None:
    """Describe how the script's schedule differs from the saved one, apart from its progress."""
    for name, saved_value in saved["schedule"].items():
        key = name.rpartition(".")[2]
        if initial:
            is_constant = initial["schedule"].get(name) == saved_value
        else:
            is_constant = key in SCHEDULE_LENGTH_KEYS
        value = requested["schedule"].get(name, saved_value)
        if is_constant and key not in SCHEDULE_PROGRESS_KEYS and value != saved_value:
            return f"the schedule's {name} is {saved_value} in the snapshot but {value} in this run"
    return None
