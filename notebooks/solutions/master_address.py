def master_address(job, service):
    return f"{job}-0.{service}"
