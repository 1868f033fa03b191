"""The module that defines each name of `ddp_tutorial.lab`. Exported scripts import from there."""

NAMES_BY_MODULE = {
    # Display
    "course.display": ("expect", "show_code", "show_diff", "show_source"),
    "course.questionnaire": ("show_questionnaire",),
    # Commands, templates and exercises
    "launching.shell": ("Job", "free_port", "run"),
    "course.kernel_templates": ("copy_template", "export_template", "outline_template"),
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
    # Run folders, and the building blocks of the numbered scripts
    "models": ("input_shape",),
    "files": ("new_run_folder",),
    "training.files": ("checkpoint_path", "save_checkpoint"),
    "training.options": ("at_least_one", "resumable_options", "training_options"),
    "world": ("on_rank_0", "single_process"),
}
LAB_MODULES = {
    name: f"ddp_tutorial.{module}" for module, names in NAMES_BY_MODULE.items() for name in names
}
