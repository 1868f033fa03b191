"""Where the names of `ddp_tutorial.lab` live. An exported script imports them from there."""

NAMES_BY_HOME = {
    # Showing things
    "course.display": ("expect", "show_code", "show_diff", "show_source"),
    "course.questionnaire": ("show_questionnaire",),
    # Running things
    "launching.shell": ("Job", "free_port", "run"),
    "course.kernel_templates": ("copy_template", "export_template"),
    "course.exercises": ("check",),
    "course.exercises.capstone": ("ORIGINAL",),
    # This machine
    "doctor": ("examine_machine",),
    "machine": ("usable_cores",),
    "course.gpus": ("usable_gpus",),
    # Clusters
    "cluster.description": ("STOCK_IMAGE",),
    "cluster.preflight": ("examine_job",),
    "cluster.rehearsal": (
        "container_command",
        "containers_in",
        "objects_in",
        "unpack_files",
        "without_script",
        "write_job",
    ),
    # Run folders, and what the ready-made scripts are built from
    "models": ("input_shape",),
    "files": ("new_run_folder",),
    "training.files": ("checkpoint_path", "save_checkpoint"),
    "training.options": ("at_least_one", "resumable_options", "training_options"),
    "world": ("on_rank_0", "single_process"),
}
LAB_MODULES = {
    name: f"ddp_tutorial.{home}" for home, names in NAMES_BY_HOME.items() for name in names
}
