def where_to_resume(steps_done, steps_per_epoch):
    return divmod(steps_done, steps_per_epoch)
